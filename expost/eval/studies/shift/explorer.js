"use strict";
const explorer = document.getElementById("explorer");
// Each point has `weights`, and [value, low, high] for `lead` and for each arm's `gold`.
const points = JSON.parse(explorer.dataset.points);
const selectAll = (selector) => [...explorer.querySelectorAll(selector)];
const criterionSliders = selectAll("input.criterion");
const shiftSliders = selectAll("input.shift");

const formatSigned = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(3);
const formatEstimate = ([value, low, high], format) =>
  `${format(value)} [${format(low)}, ${format(high)}]`;

function showPoint(point) {
  selectAll("output.weight").forEach((output, index) => {
    output.value = point.weights[index].toFixed(2);
  });
  selectAll("tbody tr").forEach((row, index) => {
    const gold = point.gold[index];
    const [value, low, high] = gold;
    row.querySelector(".gold").textContent = formatEstimate(gold, (number) => number.toFixed(3));
    row.querySelector(".change").textContent = formatSigned(value - points[0].gold[index][0]);
    row.querySelector(".bar").style.width = `${100 * value}%`;
    row.querySelector(".interval").style.left = `${100 * low}%`;
    row.querySelector(".interval").style.width = `${100 * (high - low)}%`;
  });
  document.getElementById("lead").value = formatEstimate(point.lead, formatSigned);
}

function setCriterionSliders(weights) {
  criterionSliders.forEach((slider, index) => (slider.value = weights[index]));
}

function resetShiftSliders(activeSlider) {
  selectAll("output.fraction").forEach((output, index) => {
    const slider = shiftSliders[index];
    if (slider !== activeSlider) slider.value = 0;
    output.value = slider === activeSlider ? `${Math.round((100 * slider.value) / slider.max)}%` : "";
  });
}

// Scale the other weights so that all sum to 1. If they are all 0, they get equal shares.
function rebalanceWeights(activeSlider) {
  const others = criterionSliders.filter((slider) => slider !== activeSlider);
  const total = others.reduce((sum, slider) => sum + slider.valueAsNumber, 0);
  return criterionSliders.map((slider) => {
    if (slider === activeSlider) return others.length ? slider.valueAsNumber : 1;
    const share = total ? slider.valueAsNumber / total : 1 / others.length;
    return share * (1 - activeSlider.valueAsNumber);
  });
}

function findNearestPoint(weights) {
  const getDistance = (point) => Math.hypot(...weights.map((w, index) => w - point.weights[index]));
  return points.reduce((best, point) => (getDistance(point) < getDistance(best) ? point : best));
}

for (const slider of criterionSliders) {
  slider.addEventListener("input", () => {
    const weights = rebalanceWeights(slider);
    setCriterionSliders(weights);
    resetShiftSliders(null);
    showPoint(findNearestPoint(weights));
  });
}
for (const slider of shiftSliders) {
  slider.addEventListener("input", () => {
    const point = points[Number(slider.dataset.firstPoint) + slider.valueAsNumber];
    setCriterionSliders(point.weights);
    resetShiftSliders(slider);
    showPoint(point);
  });
}
setCriterionSliders(points[0].weights);
showPoint(points[0]);
