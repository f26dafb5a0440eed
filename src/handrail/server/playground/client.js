// Talks to the server, and knows nothing of the page. Paths are relative, so that a proxy's prefix is kept.

/** `kind` says who can mend it: "key", "unavailable" (it passes by itself), "too_long" or "refused". */
class Failure extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

/** JSON that is sent as it was typed. Parsing would round long integers, and move keys such as "2024" to the front. */
class Verbatim {
  constructor(text) {
    this.text = text;
  }
}

function toJson(value) {
  if (value instanceof Verbatim) return value.text;
  if (Array.isArray(value)) return `[${value.map(toJson).join(",")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([name, item]) => `${JSON.stringify(name)}:${toJson(item)}`).join(",")}}`;
}

async function call(path, key, body, signal) {
  if (/[^ -~]/.test(key)) throw new Failure("key", "A key has only ASCII characters.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { method: body ? "POST" : "GET", headers, body: body && toJson(body), signal, cache: "no-store" };
  const reply = await fetch(path, options).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new Failure("unavailable", "The server cannot be reached. Waiting for it to come back…");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Failure("key", key ? "The server refuses this key." : "Enter the server's API key.");
  const { error } = await reply.json().catch(() => ({}));
  const kind = [502, 503].includes(reply.status) ? "unavailable" : error?.code === "context_length_exceeded" ? "too_long" : "refused";
  throw new Failure(kind, error?.message ?? error ?? `The server answers with status ${reply.status}.`);
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = new Failure("unavailable", "The connection was lost before the reply was finished.");
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch((error) => {
      throw error.name === "AbortError" ? error : lost;
    });
    if (done) throw lost;
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts.filter((part) => part.startsWith("data: "))) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice(6));
      if (event.error) throw new Failure("refused", event.error.message);
      yield event;
    }
  }
}

/** An image is too long for a command line, so the command reads it from its file. */
function curlCommand(path, key, body, images) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = [`curl ${quoted(new URL(path, location).href)}`];
  if (key) words.push('-H "Authorization: Bearer $HANDRAIL_API_KEY"');
  words.push("-H 'Content-Type: application/json'");
  let rest = toJson(body), parts = "";
  for (const { name, url } of images) {
    const start = rest.indexOf(url), header = url.indexOf(",") + 1;
    parts += `  printf %s ${quoted(rest.slice(0, start + header))}\n  base64 < ${quoted(name)}\n`;
    rest = rest.slice(start + url.length);
  }
  const command = [...words, `-d ${parts ? "@-" : quoted(rest)}`].join(" \\\n  ");
  return parts ? `{\n${parts}  printf %s ${quoted(rest)}\n} | ${command}` : command;
}
