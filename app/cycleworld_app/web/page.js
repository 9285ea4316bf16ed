// What a browser tab keeps for itself. Gradio loads the page again after a dropped connection or a restart of
// the server, so whatever survives a reload survives those too.
window.cycleworld = (() => {
  const random = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (n) => n.toString(36)).join("");
  const key = (sessionStorage["cycleworld.key"] ??= random());
  let names = null; // of the controls, once their values have been restored

  function remember(values) {
    if (!names) return;
    sessionStorage["cycleworld.controls"] = JSON.stringify(Object.fromEntries(names.map((n, i) => [n, values[i]])));
  }

  return {
    key,
    remember,
    recall: () => sessionStorage["cycleworld.controls"] ?? "",
    begin(controls) {
      names = controls;
      document.body.dataset.ready = "true";
    },
    download(file) {
      if (file) Object.assign(document.createElement("a"), { href: file.url, download: file.orig_name }).click();
      return null;
    },
    showPlayer: () => document.querySelector("#title").scrollIntoView({ behavior: "smooth" }),
  };
})();
