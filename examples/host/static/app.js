import { charts, figures, html, pictures } from "./drawing.js";

const $ = (id) => document.getElementById(id);
const readable = (task) => task[0] + task.slice(1).toLowerCase().replaceAll("_", " ");
const list = (id, texts) => $(id).replaceChildren(...texts.map((text) => html("li", {}, text)));

let choices, chosenModel, lastJob, formFor;
let busy = false;

async function api(method, path, body) {
  const isJson = body && !(body instanceof Blob);
  const headers = isJson ? { "Content-Type": "application/json" } : {};
  const response = await fetch(`api/${path}`, { method, headers, body: isJson ? JSON.stringify(body) : body });
  const content = await response.json().catch(() => null);
  if (response.ok) return content;
  throw new Error(typeof content?.detail === "string" ? content.detail : `The server answered ${response.status}.`);
}

/** An event handler that shows its failure in the element with this id. */
const reporting = (id, action) => async (event) => {
  $(id).textContent = "";
  try {
    await action(event);
  } catch (error) {
    $(id).textContent = error.message;
  }
};

async function showDataset() {
  const [dataset, template] = [$("dataset").value, $("template").value];
  list("dataset-problems", []);
  $("dataset-facts").textContent = dataset && "Checking…";
  if (!dataset) return;
  const report = await api("POST", "check", { dataset }).catch((error) => error);
  if (dataset !== $("dataset").value) return;
  if (report instanceof Error) return void ($("dataset-facts").textContent = report.message);
  const counts = Object.entries(report.subsets).map(([name, { images }]) => `${images} ${name}`);
  $("dataset-facts").textContent = `${readable(report.task)}: ${counts.join(", ")} images. Labels: ${report.labels.join(", ")}.`;
  list("dataset-problems", report.problems.slice(0, 5).map(({ file, message }) => `${file}: ${message}`));
  const fitting = choices.templates.filter(({ task }) => task === report.task);
  // The user's own choice stands, if it fits or was made while the check ran.
  if (fitting.length && template === $("template").value && !fitting.some(({ id }) => id === template)) {
    $("template").value = (fitting.find((each) => each.default) ?? fitting[0]).id;
    await showForm();
  }
}

function control({ name, type, default_value: value, min_value: min, max_value: max, options, editable }) {
  const common = { id: name, name, disabled: editable === false, "aria-describedby": `${name}-note` };
  if (options) {
    const entries = Object.values(options).map((text) => html("option", { selected: text === value }, String(text)));
    return html("select", common, ...entries);
  }
  if (type === "BOOLEAN") return html("input", { ...common, type: "checkbox", checked: value });
  if (type === "STRING") return html("input", { ...common, value });
  return html("input", { ...common, type: "number", required: true, value, min, max, step: type === "FLOAT" ? "any" : 1 });
}

async function showForm() {
  const template = choices.templates.find(({ id }) => id === $("template").value);
  $("template-facts").textContent = template ? `${template.summary} Licence of the weights: ${template.licence}.` : "";
  $("parameters").replaceChildren();
  formFor = null;
  if (!template) return;
  const groups = await api("GET", `templates/${encodeURIComponent(template.id)}/form`);
  if (template.id !== $("template").value) return;
  const field = (entry) => [
    html("label", { for: entry.name }, entry.header),
    control(entry),
    html("p", { class: "note", id: `${entry.name}-note` }, entry.description),
  ];
  $("parameters").replaceChildren(
    ...groups.map(({ header, description, fields }) =>
      html("details", {}, html("summary", {}, header), html("p", { class: "note" }, description), ...fields.flatMap(field)),
    ),
  );
  formFor = groups.flatMap(({ fields }) => fields);
}

async function train(event) {
  event.preventDefault();
  const parameters = {};
  for (const { name, default_value: usual } of formFor ?? []) {
    const input = $(name);
    const value = { checkbox: input.checked, number: input.valueAsNumber }[input.type] ?? input.value;
    if (value !== usual) parameters[name] = value;
  }
  await api("POST", "train", { dataset: $("dataset").value, template: $("template").value, parameters });
  await followJob();
}

async function followJob() {
  await showJob();
  $("job").scrollIntoView({ block: "nearest" });
}

async function showJob() {
  const job = await api("GET", "job");
  if (JSON.stringify(job) === JSON.stringify(lastJob)) return;
  const changed = job.status !== lastJob?.status || job.title !== lastJob?.title || job.model !== lastJob?.model;
  lastJob = job;
  busy = ["running", "cancelling"].includes(job.status);
  const statuses = {
    running: `${job.stage} ${Math.floor(job.percent)}%`,
    cancelling: "Cancelling…",
    cancelled: job.model ? `Cancelled. The best epoch is kept as model ${job.model}.` : "Cancelled",
    done: "Done",
    failed: "Failed",
  };
  $("job").hidden = job.status === "idle";
  $("job-title").textContent = job.title;
  $("job-status").textContent = statuses[job.status] ?? "";
  $("job-error").textContent = job.error;
  $("progress").value = job.percent;
  $("cancel").hidden = job.status !== "running";
  $("train").disabled = busy;
  list("job-warnings", job.warnings);
  $("job-curves").replaceChildren(...(job.model ? [] : charts(job.curves)));
  if (changed) await showModels(job.model ?? chosenModel);
}

async function showModels(wanted) {
  const models = await api("GET", "models");
  const model = models.find(({ id }) => id === wanted) ?? models[0];
  if (model?.id !== chosenModel) $("answer").replaceChildren();
  chosenModel = model?.id;
  $("no-models").hidden = Boolean(model);
  $("models").hidden = $("model").hidden = !model;
  $("models").tBodies[0].replaceChildren(...models.map(modelRow));
  if (!model) return;
  $("model-title").textContent = `Model ${model.id}`;
  $("model-curves").replaceChildren(...charts(model.curves));
}

function modelRow({ id, template, dataset, created, score, int8 }) {
  const button = (text, action, disabled) => html("button", { disabled, onclick: reporting("models-error", action) }, text);
  const note = (text) => html("p", { class: "note" }, text);
  const scored = ({ name, value }) => `${name} ${figures(value)}`;
  const quantize = () => api("POST", `models/${id}/int8`).then(followJob);
  const remove = () => confirm(`Delete model ${id}?`) && api("DELETE", `models/${id}`).then(() => showModels(chosenModel));
  const cells = [
    [`${id}: ${template}`, note(new Date(created).toLocaleString())],
    [dataset],
    [score ? scored(score) : "cancelled"],
    int8
      ? [html("a", { href: `api/models/${id}/int8` }, "Download INT8"), note(`${scored(int8)}, ${int8.latency_ms} ms`)]
      : [button("Quantize", quantize, busy)],
    [button("Open", () => showModels(id), id === chosenModel), " ", button("Delete", remove, busy)],
  ];
  return html("tr", { class: id === chosenModel && "chosen" }, ...cells.map((cell) => html("td", {}, ...cell)));
}

async function tryImage() {
  const [file, model] = [$("upload").files[0], chosenModel];
  if (!file) return;
  $("upload").disabled = true;
  $("answer").replaceChildren(html("p", { class: "note" }, `Looking at ${file.name}…`));
  let shown = [];
  try {
    if (file.size > choices.most_uploaded) throw new Error(`It is too large. Choose one of at most ${choices.most_uploaded / 1e6} MB.`);
    shown = pictures(await api("POST", `models/${model}/try`, file));
  } catch (error) {
    throw new Error(`${file.name}: ${error.message}`);
  } finally {
    $("answer").replaceChildren(...(model === chosenModel ? shown : []));
    Object.assign($("upload"), { disabled: false, value: "" });
  }
}

async function poll() {
  const reached = await showJob().then(() => true, () => false);
  $("offline").textContent = reached ? "" : "The server does not answer. Start it again.";
  setTimeout(poll, busy ? 250 : 1500);
}

choices = await api("GET", "choices");
const prompt = (text) => html("option", { value: "" }, text);
$("dataset").append(
  prompt(choices.datasets.length ? "Choose a dataset" : "The data folder has no subfolders"),
  ...choices.datasets.map((name) => html("option", { value: name }, name)),
);
$("template").append(prompt("Choose a template"));
for (const task of new Set(choices.templates.map(({ task }) => task))) {
  const own = choices.templates.filter((template) => template.task === task);
  $("template").append(html("optgroup", { label: readable(task) }, ...own.map(({ id, name }) => html("option", { value: id }, name))));
}
$("dataset").onchange = reporting("training-error", showDataset);
$("template").onchange = reporting("training-error", showForm);
$("training").onsubmit = reporting("training-error", train);
// A browser cannot point at an invalid field in a closed group.
$("training").addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
$("cancel").onclick = reporting("job-error", () => api("POST", "cancel").then(showJob));
$("upload").onchange = reporting("upload-error", tryImage);
poll();
