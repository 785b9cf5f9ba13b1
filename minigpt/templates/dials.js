const data = JSON.parse(document.getElementById("dial-data").textContent);
const slider = document.getElementById("distance");
const TURN = 2 * Math.PI;

function arc(angle) {
  const end = Math.min(angle, TURN - 1e-3);
  return `M0 0H10A10 10 0 ${end > Math.PI ? 1 : 0} 0 ${10 * Math.cos(end)} ${-10 * Math.sin(end)}Z`;
}

function draw() {
  const distance = Number(slider.value);
  document.getElementById("shown").value = `${distance} tokens (${(distance / data.trained).toFixed(2)}×)`;
  for (const row of data.rows) {
    data.pairs.forEach((pair, index) => {
      const dial = document.getElementById(`dial-${row.name}-${pair}`);
      const angle = (Math.min(distance, row.farthest) * row.frequencies[index]) % TURN;
      const seen = data.trained * data.unscaled[index];
      const degrees = (angle * 360) / TURN;
      dial.querySelector("path").setAttribute("d", arc(seen));
      dial.querySelector("line").setAttribute("transform", `rotate(${-degrees})`);
      dial.querySelector("small").textContent = `${Math.round(degrees)}°${angle > seen ? ", unseen" : ""}`;
      dial.classList.toggle("unseen", angle > seen);
    });
  }
}

slider.addEventListener("input", draw);
// After Back, a browser restores the slider later than this script runs, and fires no input event.
window.addEventListener("pageshow", () => setTimeout(draw));
draw();
