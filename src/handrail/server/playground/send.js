// Sends the message, streams the reply, and says what can be done if that fails.

/** Streams the reply into the running exchange, and returns the note to show under it. */
async function stream({ path, body }) {
  const { exchange, controller } = running, began = performance.now();
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  let first, note = "";
  for await (const { model, choices: [choice], usage } of events(await call(path, key(), streamed, controller.signal))) {
    exchange.author = model;
    exchange.reasoning += choice?.delta?.reasoning_content ?? "";
    exchange.content += choice?.delta?.content ?? choice?.text ?? "";
    if (choice?.finish_reason === "length") note = "Cut off by the token limit.";
    if (!first && (exchange.reasoning || exchange.content)) {
      first = performance.now();
      record({ first: `${Math.round(first - began)} ms` });
    }
    if (usage) {
      const speed = (usage.completion_tokens - 1) / ((performance.now() - first) / 1000);
      if (speed > 0 && Number.isFinite(speed)) record({ speed: speed.toFixed(speed < 10 ? 1 : 0) });
      record({ counts: `${usage.prompt_tokens}, ${usage.completion_tokens}` });
    }
    renderProgress();
  }
  return note || (exchange.content ? "" : "The model ended its reply without any text.");
}

/** Returns the fewest of the oldest exchanges that must go for `next` to fit, or 0 if dropping them all would not help. */
async function countToDrop(sentIn, earlier, next) {
  async function fitsWithout(count) {
    try {
      const { input_length } = await tokenize(key(), requestFor(sentIn, earlier.slice(count), next).body);
      return input_length <= info.max_input_tokens;
    } catch (failure) {
      if (failure.kind === "invalid" || failure.kind === "too_large") return false; // as for a prompt too long to count
      throw failure;
    }
  }
  // Raw text that is only being continued needs its last piece.
  let tooFew = 0, enough = earlier.length - (sentIn === "raw" && !next.user ? 1 : 0);
  if (!enough || !(await fitsWithout(enough))) return 0;
  while (enough - tooFew > 1) {
    const count = Math.floor((tooFew + enough) / 2);
    if (await fitsWithout(count)) enough = count;
    else tooFew = count;
  }
  return enough;
}

/** Offers to drop turns only once the server has confirmed that the message then fits. */
async function explainOverflow(failure, sentIn, next) {
  const earlier = [...conversations[sentIn]];
  const cause = failure.kind === "too_long" ? `This is too long: the model takes ${info.max_input_tokens.toLocaleString("en")} tokens.` : failure.message;
  const fields = JSON.stringify(work.fields);
  showError(cause);
  const count = await countToDrop(sentIn, earlier, next).catch(() => null);
  if (count === null || $("error").textContent !== cause || JSON.stringify(work.fields) !== fields) return;
  if (!count) {
    const parts = ["the message", sentIn === "chat" && work.fields.system && "the system prompt"].filter(Boolean).join(" or ");
    return showError(`${cause} ${earlier.length ? "Dropping turns would not help. " : ""}Shorten ${parts}${next.images.length ? ", or remove an image" : ""}.`);
  }
  Object.assign($("make-room"), { hidden: false, textContent: `Drop the oldest ${count === 1 ? "turn" : turns(count)} and send again` });
  $("make-room").onclick = () => {
    changeConversations(() => remove(sentIn, earlier.slice(0, count).map(({ id }) => id)));
    send();
  };
}

/** Moves an exchange that got no reply back into the message box, unless Clear has removed it. */
function takeBack(sentIn, exchange) {
  if (!takeOut(sentIn, [exchange.id]).length) return;
  work.fields.message = [exchange.user, work.fields.message].filter(Boolean).join("\n");
  work.attached.unshift(...exchange.images);
}

async function send() {
  const sentIn = mode(), user = work.fields.message, images = sentIn === "chat" ? [...work.attached] : [];
  if (running || !(user.trim() || images.length || (sentIn === "raw" && conversations.raw.length))) return;
  const lost = images.find(({ url }) => !url);
  if (lost) return showError(`Nothing was sent, because ${lost.name} was not kept. Attach it again, or remove it.`);
  showError("");
  // Other tabs show this note while the reply is written, and it stays if the page is left before the end.
  const exchange = newExchange(sentIn, { user, images, note: "This reply is unfinished." });
  let request, failure;
  try {
    request = requestFor(sentIn, conversations[sentIn], exchange);
    running = { exchange, controller: new AbortController() };
    work.fields.message = "";
    work.attached.splice(0, images.length);
    changeConversations(() => insert(sentIn, exchange));
    $("chat").scrollTop = $("chat").scrollHeight;
    inspect(request);
    exchange.note = await stream(request);
  } catch (error) {
    failure = error;
    exchange.note = error.name === "AbortError" ? "Stopped." : error.message;
  }
  const unanswered = failure && !exchange.content && !exchange.reasoning;
  changeConversations(() => {
    if (unanswered) takeBack(sentIn, exchange);
    running = null;
  });
  connect();
  if (!unanswered || failure.name === "AbortError") return;
  if (failure.kind === "key") showStatus(failure);
  else if (info && (failure.kind === "too_long" || failure.kind === "too_large")) explainOverflow(failure, sentIn, exchange);
  else showError(`Your message got no reply. ${request ? withFileName(failure.message, request) : failure.message}`);
}
