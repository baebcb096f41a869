// The stored models. A model's card and its messages are inside its own row, so they cannot pass for another's.

import { modelCard } from "./card.js";
import { $, figures, html, note } from "./drawing.js";
import { followJob, isBusy, onJobChange } from "./job.js";
import { api, reporting } from "./requests.js";

let models = [];
let opened = null; // the id of the model whose card is shown, and that card
let mostUploaded;

const scored = ({ name, value }) => `${name} ${figures(value)}`;
// An anomaly model has one of these as its main metric if it was scored on only one kind of image.
const UNMEASURED = { good_passed: "No defect was scored: ", defects_caught: "No good image was scored: " };
const scoreOn = (part, score) => html("div", { class: "score" }, `${UNMEASURED[score.name] ?? ""}${scored(score)} on ${part}`);

export function setUpModels(choices) {
  mostUploaded = choices.most_uploaded;
  onJobChange((job) => loadModels(isBusy() ? null : job.model));
}

export function showModel(id) {
  open(id);
  showRows();
  const shown = $(`model-${id}`);
  shown?.scrollIntoView({ block: shown.offsetHeight > 0.9 * innerHeight ? "start" : "nearest" });
}

async function loadModels(newId) {
  models = await api("GET", "models");
  open(newId ?? opened?.id);
  showRows();
}

function open(id) {
  const model = models.find((each) => each.id === id);
  if (!model) opened = null;
  else if (id !== opened?.id || "report" in model !== opened.hasReport) {
    opened = { id, hasReport: "report" in model, card: modelCard(model, mostUploaded) }; // a report follows its model
  }
}

function showRows() {
  $("no-models").hidden = models.length > 0;
  $("models").replaceChildren(...models.map(row));
}

function row(model) {
  const { id, template, dataset, created, score, report, test_score: tested, int8: quantized } = model;
  const [isOpen, error] = [id === opened?.id, html("p", { class: "error", role: "alert" })];
  const button = (text, action, disabled) => html("button", { disabled, onclick: reporting(error, action) }, text);
  const quantize = () => api("POST", `models/${id}/int8`).then(followJob);
  const test = () => api("POST", `models/${id}/test`).then(followJob);
  const remove = () => confirm(`Delete model ${id}?`) && api("DELETE", `models/${id}`).then(() => loadModels());
  const about = [
    html("h3", {}, `${id}: ${template}`),
    score ? scoreOn("validation", score) : html("div", { class: "score" }, "No validation score"),
    tested && scoreOn("the test part", tested),
    note(`${dataset}, ${new Date(created).toLocaleString()}`),
    quantized && note(quantizedFacts(quantized)),
  ];
  const actions = [
    report?.includes("report.html") && html("a", { href: `api/models/${id}/report/report.html`, target: "_blank" }, "Report"),
    tested && html("a", { href: `api/models/${id}/test_report/report.html`, target: "_blank" }, "Test results"),
    button("Test", test, isBusy()),
    quantized ? html("a", { href: `api/models/${id}/int8` }, `Download ${precisionOf(quantized)}`) : button("Quantize", quantize, isBusy()),
    button(isOpen ? "Close" : "Open", () => showModel(isOpen ? null : id)),
    button("Delete", remove, isBusy()),
  ];
  const head = html("div", { class: "row" }, html("div", {}, ...about), html("div", { class: "row" }, ...actions));
  return html("li", { id: `model-${id}`, class: isOpen && "chosen" }, head, error, isOpen && opened.card);
}

// A model that was stored without its precision is from before otx had any other.
const precisionOf = ({ precision }) => precision ?? "INT8";

function quantizedFacts(quantized) {
  const { value, latency_ms: latency, recipe } = quantized;
  const measured = [value !== undefined && scored(quantized), `${figures(latency)} ms a call`].filter(Boolean);
  return `${precisionOf(quantized)}: ${measured.join(", ")}.${recipe ? ` Quantized: ${recipe}.` : ""}`;
}
