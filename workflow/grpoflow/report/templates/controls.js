const controls = document.querySelector(".controls");
function show() {
  for (const select of controls.querySelectorAll("select")) {
    for (const panel of document.querySelectorAll(`[data-${select.id}]`)) {
      panel.hidden = panel.dataset[select.id] !== select.value;
    }
  }
}
if (controls) {
  controls.hidden = false;
  controls.addEventListener("change", show);
  show();
}
