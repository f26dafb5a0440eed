// The user's work: what is kept between visits, and the request that it makes. The page only shows it.

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
const STORED = `handrail ${location.pathname}`;
const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"}
  },
  "required":
    ["name", "age", "city"],
  "additionalProperties": false
}`;

// Each mode has a list of exchanges, {user, images, reasoning, content, note}, and a message that is not yet sent.
// An image is {name, url}. Its data URL would fill the storage, so only its name outlasts the page.
const work = {
  fields: { adapter: "", mode: "chat", system: "", temperature: "0.7", top_p: "", max_tokens: "256", seed: "", stop: "", format: "text" },
  grammars: { json_schema: EXAMPLE_SCHEMA, regex: "[0-9]{4}-[0-9]{2}-[0-9]{2}", choice: "positive\nneutral\nnegative" },
  exchanges: { chat: [], raw: [] },
  drafts: { chat: "", raw: "" },
};
const attached = []; // the images of the chat's next message

/** A tab finds its own work again, and a new tab the latest. Returns the key, which never outlasts its tab. */
function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORED) ?? localStorage.getItem(STORED));
    for (const part in work) Object.assign(work[part], saved?.[part]);
    return sessionStorage.getItem(`${STORED} key`) ?? "";
  } catch {
    return ""; // the browser forbids storage
  }
}

function save(key) {
  try {
    sessionStorage.setItem(`${STORED} key`, key);
    const text = JSON.stringify(work, (name, value) => (name === "url" ? undefined : value));
    for (const storage of [sessionStorage, localStorage]) storage.setItem(STORED, text);
  } catch {
    // Storage is forbidden or full, and the page works without it.
  }
}

const lines = (text) => text.split("\n").filter(Boolean);

/** Anything but a JSON number goes as a string, for the server to read or to refuse by name. */
const asNumber = (text) => (/^-?(0|[1-9]\d*)(\.\d+)?$/.test(text) ? new Verbatim(text) : text);

function responseFormat(type) {
  const text = work.grammars[type];
  if (type === "json_object") return { type };
  if (type !== "json_schema") return { type, value: type === "choice" ? lines(text) : text };
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Failure("refused", `The schema is not valid JSON. ${error.message}`);
  }
  return { type, json_schema: { name: "reply", schema: new Verbatim(text) } };
}

const answered = () => work.exchanges.chat.filter(({ content }) => content);
const kept = (images = []) => images.filter(({ url }) => url);

function userTurn(text, images) {
  const parts = kept(images).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function messagesFor(text) {
  const system = work.fields.system ? [{ role: "system", content: work.fields.system }] : [];
  const turns = answered().flatMap(({ user, images, content }) => [userTurn(user, images), { role: "assistant", content }]);
  return [...system, ...turns, userTurn(text, attached)];
}

/** The path and the body that send `text` after the mode's exchanges, and the images in that body. */
function requestFor(mode, text) {
  const { fields } = work;
  const before = work.exchanges.raw.map(({ user, content }) => user + content).join("");
  const body = mode === "raw" ? { prompt: before + text } : { messages: messagesFor(text) };
  for (const name of NUMBERS) if (fields[name].trim()) body[name] = asNumber(fields[name].trim());
  if (lines(fields.stop).length) body.stop = lines(fields.stop);
  if (fields.format !== "text") body.response_format = responseFormat(fields.format);
  if (fields.adapter) body.adapter_id = fields.adapter; // `model` would be passed over by a server without adapters
  if (mode === "raw") return ["v1/completions", body, []];
  return ["v1/chat/completions", body, [...answered().flatMap(({ images }) => kept(images)), ...attached]];
}
