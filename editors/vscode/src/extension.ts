import * as vscode from "vscode";
import { onDidSelect } from "./interpreters";
import { Server } from "./server";

let running: Server | undefined;

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const server = (running = new Server(context.workspaceState));
  const { registerCommand } = vscode.commands;

  async function start(): Promise<void> {
    await server.restart();
    // The Python extension tells nothing of interpreters in an untrusted workspace.
    const selections = vscode.workspace.isTrusted && (await onDidSelect(() => server.restart()));
    context.subscriptions.push(...(selections ? [selections] : []));
  }

  context.subscriptions.push(
    server,
    registerCommand("tld.openTir", () => server.panes.open("tir")),
    registerCommand("tld.openLowered", () => server.panes.open("lowered")),
    registerCommand("tld.openCuda", () => server.panes.open("cuda")),
    registerCommand("tld.openSass", () => server.panes.open("sass")),
    registerCommand("tld.restart", () => server.restart()),
    registerCommand("tld.showOutput", () => server.output.show()),
    vscode.workspace.onDidGrantWorkspaceTrust(start),
    vscode.workspace.onDidChangeConfiguration((event) => {
      if (event.affectsConfiguration("tld")) {
        // Without folders, the settings travel with the server's start.
        const isLive = vscode.workspace.workspaceFolders && !event.affectsConfiguration("tld.path");
        void (isLive ? server.reconfigure() : server.restart());
      }
    }),
  );
  await Promise.all([server.panes.reopen(), start()]);
}

export async function deactivate(): Promise<void> {
  await running?.stop();
}
