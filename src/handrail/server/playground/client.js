// Talks to the server, and knows nothing of the page. Paths are relative, so that a proxy's prefix is kept.

const KINDS = { 400: "invalid", 413: "too_large", 422: "invalid" };

/** A failed request. `kind` is "key", "too_long" (in tokens), "too_large" (in bytes), "invalid" (in another way) or "other". */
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
    throw new Failure("other", "The server cannot be reached.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Failure("key", key ? "The server refuses this key." : "Enter the server's API key.");
  const { error } = (await reply.json().catch(() => null)) ?? {};
  const message = [error?.message, error].find((each) => typeof each === "string") ?? proxyMessage(reply.status);
  throw new Failure(error?.code === "context_length_exceeded" ? "too_long" : (KINDS[reply.status] ?? "other"), message);
}

/** Returns the message for an error with no cause. Handrail always names one, so it came from a proxy or a host. */
function proxyMessage(status) {
  const advice = status === 413 ? " The request is too large for it. Send less, or raise its limit." : status >= 500 ? " It got no answer from the server." : "";
  return `A proxy in front of the server answered with status ${status}.${advice}`;
}

/** Returns the prompt that a request's body would give the model, and its length. */
async function tokenize(key, body) {
  const { messages, prompt, adapter_id } = body, adapter = adapter_id && { adapter_id };
  const asked = messages ? { messages, ...adapter } : { inputs: prompt, parameters: { ...adapter } };
  return (await call("chat_tokenize", key, asked)).json();
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = new Failure("other", "The connection was lost before the reply was finished.");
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
      if (event.error) throw new Failure("other", event.error.message);
      yield event;
    }
  }
}

/** Returns the curl command for a request. An image is too long for a command line, so the command reads its file. */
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
