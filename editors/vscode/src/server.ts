// Starts and stops `tld lsp`.

import * as vscode from "vscode";
import { LanguageClient, type Middleware, State } from "vscode-languageclient/node";
import { interpreterFor, serverCommand } from "./interpreters";
import { type Code, type CodeRequest, Panes } from "./pane";
import { type Status, StatusItem } from "./status";

const NOT_FOUND =
  "tld is not installed in the selected interpreter or on PATH. " +
  "Run `pip install '.[cuda]'` in a clone of tld's repository, or set tld.path.";
const KERNELS = /^\s*(import|from)\s+(tilelang|tvm)\b/m;

interface Choice {
  label: string;
  title: string;
  current: boolean;
  failed: boolean;
}

export class Server implements vscode.Disposable {
  readonly output = vscode.window.createOutputChannel("tld", { log: true });
  readonly panes: Panes;
  private readonly status = new StatusItem();
  private client?: LanguageClient;
  private advice?: vscode.Disposable;
  private turn = Promise.resolve();

  constructor(memory: vscode.Memento) {
    this.panes = new Panes((request) => this.code(request), memory);
  }

  /** Restarts the server. Restarts take turns, so that they never leave two servers. */
  restart(): Promise<void> {
    this.turn = this.turn
      .then(() => this.stop())
      .then(() => this.start())
      .catch((error: unknown) => this.fail(`the server does not start: ${error}`));
    return this.turn;
  }

  /** Makes the server ask again for each folder's interpreter and settings. */
  async reconfigure(): Promise<void> {
    if (this.client?.isRunning()) {
      await this.client.sendNotification("workspace/didChangeConfiguration", { settings: null });
    } else {
      await this.restart();
    }
  }

  async stop(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    this.advice?.dispose();
    await client?.dispose().catch((error: unknown) => this.output.warn(`${error}`));
  }

  dispose(): void {
    vscode.Disposable.from(this.panes, this.status, this.output).dispose();
  }

  private async start(): Promise<void> {
    // Even finding the server runs programs that the workspace may have chosen.
    if (!vscode.workspace.isTrusted) {
      this.status.show({ state: "untrusted", message: "trust this workspace to check kernels" });
      return;
    }
    this.status.show({ state: "busy", message: "starting" });
    const command = await serverCommand();
    if (!command) {
      this.adviseInstalling();
      return this.fail(NOT_FOUND);
    }
    this.output.info(`Starting ${[command.command, ...command.args].join(" ")}`);
    const loose = vscode.workspace.workspaceFolders?.length ? {} : await settingsFor(undefined);
    const client = new LanguageClient("tld", "tld", command, {
      documentSelector: [{ scheme: "file", language: "python" }],
      initializationOptions: { ...loose, trusted: true },
      outputChannel: this.output,
      middleware: this.middleware(),
    });
    client.onNotification("tld/status", (status: Status) => {
      this.status.show(status);
      if (status.state === "error") {
        this.output.error(status.message);
      }
    });
    client.onNotification("tld/codeChanged", () => this.panes.update());
    client.onDidChangeState(({ newState }) => {
      if (newState === State.Stopped && this.client === client) {
        this.fail("the server has stopped");
      }
    });
    this.client = client;
    await client.start();
  }

  private middleware(): Middleware {
    return {
      workspace: {
        configuration: ({ items }) =>
          Promise.all(
            items.map(({ scopeUri }) =>
              settingsFor(scopeUri ? vscode.Uri.parse(scopeUri) : undefined),
            ),
          ),
      },
      executeCommand: async (command, args, next) => {
        const [uri, kernel] = args as (string | undefined)[];
        if (command === "tld.showTir" || command === "tld.showCuda") {
          return this.panes.open(command === "tld.showTir" ? "tir" : "cuda", uri, kernel);
        }
        if (command !== "tld.chooseSpecialization") {
          return next(command, args);
        }
        const asked = { uri, kernel, detailed: true };
        const choices = await this.client?.sendRequest<Choice[]>("tld/specializations", asked);
        const items = (choices ?? []).map((choice) => ({
          label: choice.title,
          description: [choice.current && "shown", choice.failed && "fails"]
            .filter(Boolean)
            .join(", "),
          choice,
        }));
        const placeHolder = "Show which specialization? A `# tld:` directive adds one.";
        const picked = await vscode.window.showQuickPick(items, { placeHolder });
        return picked && next(command, [uri, kernel, picked.choice.label]);
      },
    };
  }

  private async code(request: CodeRequest): Promise<Code | null> {
    const client = this.client?.isRunning() ? this.client : undefined;
    return (await client?.sendRequest<Code | null>("tld/code", request).catch(() => null)) ?? null;
  }

  /** Says how to install tld, once, as soon as a file with kernels is open. */
  private adviseInstalling(): void {
    const advise = async (documents: readonly vscode.TextDocument[]) => {
      if (documents.some((each) => each.languageId === "python" && KERNELS.test(each.getText()))) {
        this.advice?.dispose();
        if (await vscode.window.showErrorMessage(NOT_FOUND, "Try Again")) {
          await this.restart();
        }
      }
    };
    this.advice = vscode.workspace.onDidOpenTextDocument((document) => advise([document]));
    void advise(vscode.workspace.textDocuments);
  }

  private fail(message: string): void {
    this.output.error(message);
    this.status.show({ state: "error", message });
  }
}

async function settingsFor(folder: vscode.Uri | undefined): Promise<object> {
  const target = vscode.workspace.getConfiguration("tld", folder).get("target", "");
  return { interpreter: await interpreterFor(folder), target: target || undefined };
}
