// Attaches images to the next message. Files are sent unchanged, so the server sees what any other client would send.

const megabytes = (bytes) => `${(bytes / 1e6).toLocaleString("en", { maximumSignificantDigits: 3 })} MB`;

function detach(image) {
  work.attached = work.attached.filter((other) => other !== image);
  save();
  renderControls();
}

async function readImage(file) {
  const { name, size } = file, reader = new FileReader();
  if (size > info.max_image_bytes) {
    throw new Error(`${name} has ${megabytes(size)}, and the limit (max_image_bytes) is ${megabytes(info.max_image_bytes)}. Compress it.`);
  }
  await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
  if (reader.error) throw new Error(`${name} cannot be read.`);
  return { name, url: reader.result };
}

/**
 * Asks the server whether it can read an image, and detaches the image if not.
 * The browser cannot judge that: it shows truncated files, and cannot show some formats that the server reads.
 */
async function checkImage(image) {
  const request = { body: { messages: [userTurn({ user: "?", images: [image] })] }, images: [image] };
  const failure = await tokenize(key(), request.body).then(() => null, (failure) => failure);
  if (!failure) return;
  const message = failure.kind === "too_large" ? `${image.name} cannot be sent. ${failure.message}` : withFileName(failure.message, request);
  if (message === failure.message) return; // the error is not about the image, and will show on sending if it matters
  detach(image);
  throw new Error(message);
}

async function attach(files) {
  const refuse = ({ message }) => showError([...lines($("error").textContent), message].join("\n"));
  showError("");
  for (const file of files) {
    const image = await readImage(file).catch(refuse);
    if (!image) continue;
    const lost = work.attached.findIndex(({ name, url }) => !url && name === image.name);
    work.attached[lost < 0 ? work.attached.length : lost] = image;
    save();
    renderControls();
    checkImage(image).catch(refuse);
  }
}
