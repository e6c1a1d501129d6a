// The server's API. Whatever goes wrong is thrown as an Error whose message can be shown.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// The data of each server-sent event. The network may cut the stream anywhere, even inside a character.
async function* readEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let data = [];
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) {
        data.push(line.slice("data:".length).trim());
      } else if (!line && data.length) {
        yield data.join("\n");
        data = [];
      }
    }
  }
}

async function* readChunks(body) {
  for await (const data of readEvents(body)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection ended before the reply did.");
}

export class Client {
  key = "";

  async listModels() {
    const response = await this.#request("v1/models", {});
    return (await response.json()).data.map((model) => model.id);
  }

  // Resolves, once the server has accepted the request, to an iterator over the reply's chunks.
  async chat(request, signal) {
    const response = await this.#request("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ ...request, stream: true }),
      signal,
    });
    return readChunks(response.body);
  }

  async #request(path, options) {
    const headers = { ...options.headers };
    // A header's characters are bytes, and the server compares UTF-8.
    if (this.key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}`;
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new Refusal(response.status, body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
}
