// Builds the request from the conversation and the page's fields.

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
const ESCAPES = { n: "\n", r: "\r", t: "\t", "\\": "\\" };

const lines = (text) => text.split("\n").filter(Boolean);
const unescaped = (text) => text.replace(/\\([nrt\\])/g, (_, letter) => ESCAPES[letter]);
const kept = (images) => images.filter(({ url }) => url);

/** Returns the value to send for a number field. Anything but a JSON number is sent as a string, for the server to judge. */
const asNumber = (text) => (/^-?(0|[1-9]\d*)(\.\d+)?$/.test(text) ? new Verbatim(text) : text);

function responseFormat(type) {
  const text = work.grammars[type];
  if (type === "json_object") return { type };
  if (type !== "json_schema") return { type, value: type === "choice" ? lines(text) : text };
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Failure("other", `The schema is not valid JSON. ${error.message}`);
  }
  return { type, json_schema: { name: "reply", schema: new Verbatim(text) } };
}

function userTurn({ user: text, images }) {
  const parts = kept(images).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

/** Returns the path and the body that send `next` after the `earlier` exchanges, and the images in that body. */
function requestFor(mode, earlier, next) {
  const { fields } = work, parameters = {};
  for (const name of NUMBERS) if (fields[name].trim()) parameters[name] = asNumber(fields[name].trim());
  if (lines(fields.stop).length) parameters.stop = lines(fields.stop).map(unescaped);
  if (fields.format !== "text") parameters.response_format = responseFormat(fields.format);
  if (fields.adapter) parameters.adapter_id = fields.adapter; // a server without adapters would ignore `model`
  if (mode === "raw") {
    const prompt = earlier.map(({ user, content }) => user + content).join("") + next.user;
    return { path: "v1/completions", body: { prompt, ...parameters }, images: [] };
  }
  const answered = earlier.filter(({ content }) => content);
  const messages = [
    ...(fields.system ? [{ role: "system", content: fields.system }] : []),
    ...answered.flatMap((exchange) => [userTurn(exchange), { role: "assistant", content: exchange.content }]),
    userTurn(next),
  ];
  const images = [...answered, next].flatMap((exchange) => kept(exchange.images));
  return { path: "v1/chat/completions", body: { messages, ...parameters }, images };
}

/** Returns an error message with the image's file name where the server named its place, such as `messages[4].content[0]`. */
function withFileName(message, { body, images }) {
  return message.replace(/^messages\[(\d+)\]\.content\[(\d+)\]:/, (place, turn, part) => {
    const url = body.messages?.[turn]?.content[part]?.image_url?.url;
    return images.findLast((image) => image.url === url)?.name ?? place;
  });
}
