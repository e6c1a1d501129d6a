// The controls. Nothing is stored: the conversation and the key last as long as the page.
import { Client, Refusal } from "./client.js";
import { Transcript } from "./transcript.js";

const element = (id) => document.getElementById(id);
const message = element("message");
const client = new Client();
const transcript = new Transcript(element("transcript"));
let running = null; // the AbortController of the reply in progress

// ---- The key ----

// Resolves to whether one was given.
async function askForKey() {
  const dialog = element("key-dialog");
  element("key-reason").textContent = client.key ? "The server refused that key." : "This server needs an API key.";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  client.key = dialog.returnValue ? element("key").value.trim() : "";
  element("key").value = "";
  return Boolean(dialog.returnValue);
}

async function withKey(request) {
  for (;;) {
    try {
      return await request();
    } catch (error) {
      if (!(error instanceof Refusal && error.status === 401 && (await askForKey()))) throw error;
    }
  }
}

// ---- The header ----

async function listModels() {
  const names = await withKey(() => client.listModels());
  element("model").replaceChildren(...names.map((name) => new Option(name, name)));
  element("model").hidden = false;
}

function showSettings(shows) {
  element("settings").hidden = !shows;
  element("show-settings").setAttribute("aria-expanded", shows);
}

function settingsAreValid() {
  if (!element("temperature").validity.valid) showSettings(true);
  return element("temperature").reportValidity();
}

function newChat() {
  running?.abort();
  setRunning(null);
  transcript.clear();
  element("error").textContent = element("announcement").textContent = "";
  message.focus();
}

// ---- The composer ----

function fitMessage() {
  // The field keeps its height meanwhile, or the transcript would grow and lose its place.
  const field = message.parentElement;
  field.style.minHeight = `${field.offsetHeight}px`;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
  field.style.minHeight = "";
}

function setMessage(text) {
  message.value = text;
  fitMessage();
}

function setRunning(controller) {
  running = controller;
  element("send").textContent = running ? "Stop" : "Send";
}

// Safari ends a composition before the key that ends it arrives, and marks that key with this code alone.
function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}

// ---- A turn ----

async function streamReply(turn, messages, signal) {
  const system = element("system").value;
  const temperature = element("temperature").value;
  if (!element("model").value) await listModels();
  const request = {
    model: element("model").value,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: temperature ? Number(temperature) : undefined,
  };
  for await (const chunk of await withKey(() => client.chat(request, signal))) {
    turn.take(chunk);
    transcript.follow();
  }
}

// A question that got no reply goes back to the composer, ahead of whatever has been typed since.
function withdraw(turn, error = "") {
  transcript.withdrawLast();
  setMessage([turn.question, message.value].filter(Boolean).join("\n\n"));
  element("error").textContent = error;
  element("announcement").textContent = error ? "" : "Stopped";
}

async function send() {
  if (running || !message.value.trim() || !settingsAreValid()) return;
  const messages = [...transcript.messages, { role: "user", content: message.value }];
  const turn = transcript.begin(message.value);
  const controller = new AbortController();
  setRunning(controller);
  setMessage("");
  element("error").textContent = "";
  element("announcement").textContent = "Replying";

  const failure = await streamReply(turn, messages, controller.signal).catch((error) => error);
  if (running !== controller) return; // a new chat has begun
  setRunning(null);
  const ending = failure && controller.signal.aborted ? { wasStopped: true } : { error: failure?.message };
  if (failure && turn.isEmpty) withdraw(turn, ending.error);
  else element("announcement").textContent = turn.finish(ending);
  transcript.follow();
}

// ---- Events ----

element("show-settings").addEventListener("click", () => showSettings(element("settings").hidden));
element("new-chat").addEventListener("click", newChat);
element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
message.addEventListener("input", fitMessage);
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  send();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event) && !element("key-dialog").open) running?.abort();
});
addEventListener("resize", fitMessage);

listModels().catch((error) => (element("error").textContent = error.message));
