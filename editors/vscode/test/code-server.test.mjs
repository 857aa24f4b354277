// The packaged extension in a real VS Code: code-server, driven by headless Chromium.
// `make test-vscode` installs both. Screenshots go to screenshots/.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";
import { createInterface } from "node:readline";
import { after, before, test } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { chromium } from "playwright-core";

const PATIENCE = 30_000;
const COLD_START = 180_000;
const extension = path.dirname(import.meta.dirname);
const scratch = fs.realpathSync(fs.mkdtempSync(path.join(tmpdir(), "tld-vscode-")));
const folder = `${scratch}/kernels`;
const env = { ...process.env, TLD_HOME: `${scratch}/home`, XDG_CONFIG_HOME: `${scratch}/config` };
const places = ["--user-data-dir", `${scratch}/user`, "--extensions-dir", `${scratch}/extensions`];
const which = (name) => execFileSync("which", [name], { encoding: "utf8" }).trim();
const daemon = () => JSON.parse(execFileSync("tld", ["status", "--json"], { env }));

let server, browser, page;

const status = (state) => page.locator(`.statusbar-item[aria-label*="tld is ${state}"]`);
const source = () => page.locator('.monaco-editor[data-uri$="gemm.py"]');
const pane = () => page.locator('.monaco-editor[data-uri^="tld:"]');
const hoverBox = () => page.locator(".monaco-hover:visible");
const screenshot = (name) => page.screenshot({ path: `${extension}/screenshots/${name}.png` });
const lineOf = (text) =>
  fs.readFileSync(`${folder}/gemm.py`, "utf8").split(text)[0].split("\n").length;

async function quickInput(text, label) {
  await page.keyboard.press("F1");
  await page.locator(".quick-input-box input").fill(text);
  await page.locator(".quick-input-list .monaco-list-row", { hasText: label }).first().waitFor();
  await page.keyboard.press("Enter");
}

const command = (title) => quickInput(`>${title}`, title);
const goTo = (text, column) => quickInput(`:${lineOf(text)}:${column}`, /line \d+/i);

async function append(text, typed) {
  await goTo(text, 1);
  await page.keyboard.press("End");
  await page.keyboard.type(typed);
}

/** The texts of the pane's lines that are highlighted. */
function highlighted() {
  return pane().evaluate((editor) => {
    const marks = editor.querySelectorAll('.view-overlays [class*="TextEditorDecorationType"]');
    const tops = [...marks].map((each) => each.parentElement.style.top);
    const lines = [...editor.querySelectorAll(".view-line")];
    return lines.flatMap((each) => (tops.includes(each.style.top) ? [each.textContent] : []));
  });
}

async function until(what, condition) {
  for (const deadline = Date.now() + PATIENCE; !(await condition()); await pause(50)) {
    assert(Date.now() < deadline, `gave up waiting until ${what}`);
  }
}

async function startServer() {
  const quiet = ["--disable-telemetry", "--disable-update-check", "--auth", "none"];
  server = spawn("code-server", [...places, ...quiet, "--bind-addr", "127.0.0.1:0"], {
    env: { ...env, EXTENSIONS_GALLERY: "{}" },
    stdio: ["ignore", "pipe", "inherit"],
    detached: true,
  });
  for await (const line of createInterface(server.stdout)) {
    const address = line.match(/listening on (http:\S+)/);
    if (address) {
      server.stdout.resume();
      return address[1];
    }
  }
  assert.fail("code-server did not start");
}

before(async () => {
  fs.cpSync(`${import.meta.dirname}/workspace`, folder, { recursive: true });
  fs.cpSync(`${import.meta.dirname}/settings.json`, `${scratch}/user/User/settings.json`);
  // The login shell that VS Code asks for its PATH may not know of this environment.
  const machine = { "tld.interpreter": path.join(path.dirname(which("tld")), "python") };
  fs.mkdirSync(`${scratch}/user/Machine`);
  fs.writeFileSync(`${scratch}/user/Machine/settings.json`, JSON.stringify(machine));
  execFileSync("code-server", [...places, "--install-extension", `${extension}/tld.vsix`], {
    env: { ...env, EXTENSIONS_GALLERY: "{}" },
  });
  const address = await startServer();
  browser = await chromium.launch({
    executablePath: which("chromium"),
    args: ["--disable-gpu", "--disable-quic", "--disable-background-networking"],
  });
  page = await browser.newPage({ viewport: { width: 1640, height: 1040 } });
  page.setDefaultTimeout(PATIENCE);
  const outside = (url) => url.protocol.startsWith("http") && url.hostname !== "127.0.0.1";
  await page.route(outside, (route) => route.abort());
  await page.goto(`${address}?folder=${encodeURIComponent(folder)}`);
});

after(async () => {
  await browser?.close();
  if (server?.exitCode === null) {
    process.kill(-server.pid);
    await once(server, "exit");
  }
  execFileSync("tld", ["stop"], { env });
  fs.rmSync(scratch, { recursive: true, force: true, maxRetries: 5 });
});

test("a session in VS Code", async (context) => {
  // Each step builds on the one before.
  const step = (name, work) =>
    context.test(name, () =>
      work().catch(async (error) => {
        await screenshot(`failed-${name.replace(/\W+/g, "-")}`);
        context.diagnostic(await status("").getAttribute("aria-label"));
        throw error;
      }),
    );

  await step("nothing runs in Restricted Mode", async () => {
    await page.getByRole("treeitem", { name: "gemm.py" }).dblclick({ timeout: COLD_START });
    await status("untrusted").waitFor({ timeout: COLD_START });
    assert.equal(daemon().running, false);
  });

  await step("trusting the workspace starts the server", async () => {
    await status("untrusted").click();
    await page.getByRole("button", { name: /^Trust(,|$)/ }).click();
    await page.getByText("You trust this folder").waitFor();
    await page.keyboard.press("Escape");
    await quickInput("gemm.py", "gemm.py");
    const settled = status("ready").or(status("error"));
    const outcome = await settled.getAttribute("aria-label", { timeout: COLD_START });
    assert.match(outcome, /tld is ready/);
    await command("View: Toggle Primary Side Bar Visibility");
    await source().getByText(/\d+.registers/).waitFor();
    await source().getByText(/iterations/).first().waitFor();
  });

  await step("a lens opens the CUDA, which follows the cursor and cannot be edited", async () => {
    await source().getByText(/show.CUDA/).click();
    await pane().getByText("#include").first().waitFor();
    await goTo("T.gemm", 1);
    await until("the gemm's lines are marked", async () => /wgmma/.test(await highlighted()));
    await pane().click();
    await page.keyboard.type("x");
    await page.getByText("read-only editor").first().waitFor();
    await command("View: Focus First Editor Group");
  });

  await step("the pane follows an edit", async () => {
    await append("* 1.25", " + 7.75");
    await until("the new constant is there", async () => /7\.75/.test(await highlighted()));
  });

  await step("a mistake is marked, and the hover gives the last good answer", async () => {
    await append("* 1.25", " + bias");
    await source().locator(".squiggly-error").waitFor();
    await command("Show or Focus Hover");
    await hoverBox().getByText(/'bias' is not defined/).waitFor();
    await hoverBox().getByText(/last good build/).waitFor();
    await screenshot("mistake");
    await page.keyboard.press("Escape");
    for (const _ of " + 7.75 + bias") {
      await page.keyboard.press("Backspace");
    }
    await source().locator(".squiggly-error").waitFor({ state: "detached" });
  });

  await step("a lens chooses the specialization", async () => {
    await source().getByText(/1.of.2/).click();
    await page.locator(".quick-input-list .monaco-list-row", { hasText: "stages=8" }).click();
    await source().getByText(/2.of.2/).waitFor();
  });

  await step("too much shared memory is an error, beside a hover and the CUDA", async () => {
    await goTo("T.Pipelined", 1);
    await page.keyboard.press("End");
    await page.keyboard.press("ArrowLeft");
    await page.keyboard.press("ArrowLeft");
    await page.keyboard.type(" + 2");
    await source().locator(".squiggly-error").waitFor();
    await status("ready").waitFor();
    await command("View: Focus Problems");
    await page.getByText("shared-memory-limit").waitFor();
    await command("View: Focus First Editor Group");
    await goTo("import tilelang", 1);
    await goTo("T.gemm", 20);
    await command("Show or Focus Hover");
    await hoverBox().getByText(/WGMMA/).first().waitFor();
    await until("the gemm's lines are marked", async () => /wgmma/.test(await highlighted()));
    await screenshot("overview");
    await page.keyboard.press("Escape");
  });

  await step("the folder's interpreter is used, and the server can be restarted", async () => {
    fs.mkdirSync(`${folder}/.vscode`, { recursive: true });
    fs.writeFileSync(`${folder}/.vscode/settings.json`, '{"tld.interpreter": "lost/python"}');
    await page.locator(`.statusbar-item[aria-label*="${folder}/lost/python"]`).waitFor();
    fs.writeFileSync(`${folder}/.vscode/settings.json`, "{}");
    await status("ready").waitFor();
    await goTo("import tilelang", 1);
    await source().getByText(/2.of.2/).waitFor();
    await command("tld: Restart the Language Server");
    await source().getByText(/1.of.2/).waitFor(); // a new server knows nothing of the choice
    await page.getByText("shared-memory-limit").waitFor();
  });
});
