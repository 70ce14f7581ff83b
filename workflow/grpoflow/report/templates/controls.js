const promptPicker = document.querySelector("#prompt");

function showCompletions() {
  const results = JSON.parse(document.querySelector("[data-results]").dataset.results);
  for (const panel of document.querySelectorAll("[data-prompt]")) {
    panel.hidden = panel.dataset.prompt !== promptPicker.value;
  }
  for (const pane of document.querySelectorAll(".pane")) {
    const [arm, seed, step] = [...pane.querySelectorAll("select")].map((select) => select.value);
    const name = [promptPicker.value, arm, seed, step === "result" ? results[`${arm}-${seed}`] : step].join("-");
    const cell = document.getElementById(`cell-${name}`) ?? document.getElementById("no-sample");
    pane.querySelector(".shown").replaceChildren(cell.content.cloneNode(true));
  }
}

if (promptPicker) {
  for (const controls of document.querySelectorAll(".controls")) controls.hidden = false;
  // The address holds the view, so that Reload, Back and a shared link all show it. An arm goes by its name.
  const pickers = [...document.querySelectorAll("select")];
  const nameOf = (option) => option.dataset.name ?? option.value;
  const restore = () => {
    const view = [...new URLSearchParams(location.search).values()];
    pickers.forEach((picker, place) => {
      for (const option of picker.options) if (nameOf(option) === view[place]) picker.value = option.value;
    });
    showCompletions();
  };
  document.addEventListener("change", () => {
    showCompletions();
    const view = new URLSearchParams(pickers.map((picker) => [picker.name, nameOf(picker.selectedOptions[0])]));
    history.replaceState(null, "", `?${view}#completions`);
  });
  restore();
  for (const event of ["pageshow", "popstate"]) addEventListener(event, () => setTimeout(restore));
}

for (const figure of document.querySelectorAll("figure")) {
  const link = Object.assign(document.createElement("a"), { text: "Save as SVG", href: "#" });
  link.download = `${figure.dataset.name}.svg`;
  link.addEventListener("click", () => {
    const svg = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    link.href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
  });
  figure.append(link);
}

function unfold(hash) {
  document.getElementById(hash.slice(1))?.closest("details")?.setAttribute("open", "");
}

for (const link of document.querySelectorAll("nav a")) link.addEventListener("click", () => unfold(link.hash));
unfold(location.hash);
addEventListener("beforeprint", () => {
  for (const section of document.querySelectorAll("details")) section.open = true;
});
