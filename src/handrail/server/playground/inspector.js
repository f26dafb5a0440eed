// Shows the last request's speed, prompt and curl command in a pane that survives a reload.

const HIDDEN_NOTE = "The server hides the operator's part of the prompt. Start it with the setting reveal_prompt to see that here.";

function renderInspector() {
  const { curl = "", prompt = "", placeholder, fault } = work.inspected;
  for (const id of ["speed", "first", "counts"]) $(id).textContent = work.inspected[id] ?? "–";
  if ($("curl").textContent !== curl) $("curl").textContent = curl; // writing it again would undo a selection
  $("copy").disabled = !curl;
  const pieces = placeholder ? prompt.split(placeholder) : [prompt];
  $("prompt").replaceChildren(...pieces.flatMap((piece) => [element("mark"), piece]).slice(1));
  $("prompt-note").textContent = fault ?? (placeholder ? HIDDEN_NOTE : "");
  $("prompt").scrollTop = $("prompt").scrollHeight;
}

function record(facts) {
  Object.assign(work.inspected, facts);
  renderInspector();
  save();
}

async function inspect(request) {
  const inspected = (work.inspected = {});
  $("copy").textContent = "Copy";
  record({ curl: curlCommand(request.path, key(), request.body, request.images) });
  const facts = await tokenize(key(), request.body).then(
    ({ templated_text, placeholder }) => ({ prompt: templated_text, placeholder }),
    (failure) => ({ fault: `The prompt cannot be shown. ${withFileName(failure.message, request)}` }),
  );
  if (work.inspected === inspected) record(facts);
}

async function copyCommand() {
  getSelection().selectAllChildren($("curl"));
  // The clipboard is closed to pages served over plain HTTP from another machine.
  const copied = await navigator.clipboard?.writeText(work.inspected.curl).then(() => true, () => false);
  $("copy").textContent = copied ? "Copied" : "Selected";
}
