// Holds the user's conversations and inputs, and the functions that change them. Nothing here touches the page.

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
const MAX_UNDO = 20;

// Each mode has a list of exchanges, {id, time, user, images, author, reasoning, content, note}, which all tabs share.
// An image is {name, url}. Its data URL would fill the storage, so only its name survives a reload.
const conversations = { chat: [], raw: [] };

// The state that is private to each tab. Parameters start empty, so that the model answers as it does for any other caller.
const work = {
  fields: { adapter: "", mode: "chat", system: "", temperature: "", top_p: "", max_tokens: "", seed: "", stop: "", format: "text", message: "" },
  grammars: { json_schema: EXAMPLE_SCHEMA, regex: "[0-9]{4}-[0-9]{2}-[0-9]{2}", choice: "positive\nneutral\nnegative" },
  attached: [], // the images of the chat's next message
  removals: { chat: [], raw: [] }, // for each Drop or Clear, the exchanges that it removed
  inspected: {}, // what the inspector shows of the last request
};

/** Returns an exchange whose time puts it last in its conversation, even if the clock was set back. */
function newExchange(mode, parts) {
  const time = Math.max(Date.now(), (conversations[mode].at(-1)?.time ?? 0) + 1);
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), time, images: [], reasoning: "", content: "", ...parts };
}

/** Inserts an exchange into its conversation in order of time, replacing any older copy of it. */
function insert(mode, exchange) {
  conversations[mode] = [...conversations[mode].filter(({ id }) => id !== exchange.id), exchange].sort((a, b) => a.time - b.time);
}

/** Takes exchanges out of a conversation, and returns them. */
function takeOut(mode, ids) {
  const taken = conversations[mode].filter(({ id }) => ids.includes(id));
  conversations[mode] = conversations[mode].filter((exchange) => !taken.includes(exchange));
  return taken;
}

/** Takes exchanges out in one step that can be undone. */
function remove(mode, ids) {
  const taken = takeOut(mode, ids);
  if (taken.length) work.removals[mode] = [...work.removals[mode], taken].slice(-MAX_UNDO);
}

function undoRemoval(mode) {
  for (const exchange of work.removals[mode].pop()) insert(mode, exchange);
}
