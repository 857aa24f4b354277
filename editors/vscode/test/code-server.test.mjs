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

const python = path.join(path.dirname(which("tld")), "python");
const olderPython = path.resolve(extension, "../../.venv-tilelang/0.1.12/bin/python");
// It fails with the version of the TileLang that runs it.
const TELLS_VERSION = `import tilelang

@tilelang.jit
def tell(n=1):
    raise ValueError(f"built by TileLang {tilelang.__version__}")
`;

let server, address, browser, page;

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
const cursorOn = (line) => page.locator(".statusbar").getByText(`Ln ${line},`).waitFor();

async function goTo(text, column) {
  await quickInput(`:${lineOf(text)}:${column}`, new RegExp(`line ${lineOf(text)}\\b`, "i"));
  await page.locator(".quick-input-widget").waitFor({ state: "hidden" });
  await cursorOn(lineOf(text));
}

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

/** The language server that this test's code-server has started. */
function languageServer() {
  const listed = execFileSync("ps", ["-eo", "pid,ppid,args"], { encoding: "utf8" });
  const rows = listed.split("\n").map((row) => row.trim().split(/\s+/));
  const parents = new Map(rows.map(([pid, parent]) => [pid, parent]));
  const isOurs = (pid) => pid && (pid === `${server.pid}` || isOurs(parents.get(pid)));
  return Number(rows.find((row) => row.at(-1) === "lsp" && isOurs(row[0]))?.[0]);
}

async function startServer() {
  const quiet = ["--disable-telemetry", "--disable-update-check", "--auth", "none"];
  server = spawn("code-server", [...places, ...quiet, "--bind-addr", "127.0.0.1:0"], {
    // Only the selected interpreter leads to tld.
    env: { ...env, EXTENSIONS_GALLERY: "{}", PATH: env.PATH.replaceAll(path.dirname(python), "/") },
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
  fs.writeFileSync(`${folder}/.selected`, python);
  const vsce = `${extension}/node_modules/.bin/vsce`;
  const lax = ["--allow-missing-repository", "--skip-license", "--no-dependencies"];
  execFileSync(vsce, ["package", ...lax, "--out", `${scratch}/python.vsix`], {
    cwd: `${import.meta.dirname}/python-extension`,
  });
  for (const vsix of [`${extension}/tld.vsix`, `${scratch}/python.vsix`]) {
    execFileSync("code-server", [...places, "--install-extension", vsix], {
      env: { ...env, EXTENSIONS_GALLERY: "{}" },
    });
  }
  address = await startServer();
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

  await step("typing a correct line marks nothing", async () => {
    await status("ready").waitFor();
    await append("T.clear(acc)", "");
    await page.keyboard.press("Enter");
    await cursorOn(lineOf("T.clear(acc)") + 1);
    const typed = "T.fill(acc, 0)";
    for (const key of typed) {
      await page.keyboard.type(key, { delay: 120 });
      assert.equal(await source().locator(".squiggly-error").count(), 0, `after ${key}`);
    }
    await page.keyboard.press("Control+Shift+K");
    await source().getByText(/\bfill\b/).waitFor({ state: "detached" });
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

  await step("a killed server comes back", async () => {
    const killed = languageServer();
    process.kill(killed, "SIGKILL");
    await until("another runs", () => languageServer() && languageServer() !== killed);
    await status("ready").waitFor();
    await page.getByText("shared-memory-limit").waitFor();
  });

  await step("the pane outlasts a reload, and never shows another file's code", async () => {
    await command("View: Focus First Editor Group");
    await command("File: Revert File");
    await page.locator(".tab.dirty").waitFor({ state: "detached" });
    await goTo("import tilelang", 1);
    await status("ready").waitFor();
    await page.reload();
    await pane().getByText("#include").first().waitFor({ timeout: COLD_START });
    await append("* 1.25", " + bias");
    await page.locator('.tab .monaco-icon-label[aria-label*="Stale"]').waitFor();
    await goTo("import tilelang", 1);
    await pane().click();
    await page.keyboard.press("Control+Home");
    await pane().getByText(/STALE.*gemm\.py:gemm/).waitFor();
    await command("View: Focus First Editor Group");
    await command("File: Revert File");
    fs.writeFileSync(`${folder}/tell.py`, TELLS_VERSION);
    await quickInput("tell.py", "tell.py");
    await pane().getByText(/no.CUDA.for.this.place.in.tell\.py/).waitFor();
  });

  await step("an open file that is deleted is still checked", async () => {
    fs.rmSync(`${folder}/tell.py`);
    await page.locator(".tab .strikethrough").waitFor();
    await quickInput(":5:24", /line \d+/i);
    await page.keyboard.type("still ");
    await command("View: Focus Problems");
    await page.getByText(/still built by TileLang/).first().waitFor();
    await command("View: Focus First Editor Group");
    await command("View: Revert and Close Editor");
    await page.locator(".tab", { hasText: "tell.py" }).waitFor({ state: "detached" });
  });

  await step("without tld, a notification says how to install it", async () => {
    await quickInput("gemm.py", "gemm.py");
    fs.writeFileSync(`${folder}/.selected`, fs.realpathSync(python));
    await page.locator(".notifications-toasts").getByText(/pip install/).waitFor();
    await screenshot("missing");
    fs.writeFileSync(`${folder}/.selected`, python);
    await status("ready").waitFor({ timeout: COLD_START });
  });

  await step("each folder is compiled by its own interpreter", async () => {
    const selected = { newer: python, older: olderPython };
    for (const [name, interpreter] of Object.entries(selected)) {
      fs.mkdirSync(`${folder}/${name}`);
      fs.writeFileSync(`${folder}/${name}/.selected`, interpreter);
      fs.writeFileSync(`${folder}/${name}/${name}.py`, TELLS_VERSION);
    }
    const folders = Object.keys(selected).map((name) => ({ path: name }));
    fs.writeFileSync(`${folder}/two.code-workspace`, JSON.stringify({ folders }));
    await page.goto(`${address}?workspace=${encodeURIComponent(`${folder}/two.code-workspace`)}`);
    await page.getByRole("treeitem", { name: "newer.py" }).dblclick({ timeout: COLD_START });
    await page.getByRole("treeitem", { name: "older.py" }).dblclick();
    await command("View: Focus Problems");
    for (const version of [/TileLang 0\.1\.12/, /TileLang 0\.1\.(?!12)/]) {
      await page.locator(".markers-panel").getByText(version).waitFor({ timeout: COLD_START });
    }
    await screenshot("two-folders");
  });
});
