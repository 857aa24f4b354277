// Shows the server's state in the status bar.

import * as vscode from "vscode";

const ICONS = {
  idle: "circle-outline",
  ready: "check",
  busy: "sync~spin",
  untrusted: "shield",
  error: "error",
};

export interface Status {
  state: keyof typeof ICONS;
  message: string;
}

export class StatusItem implements vscode.Disposable {
  private readonly item = vscode.window.createStatusBarItem("tld", vscode.StatusBarAlignment.Right);

  constructor() {
    this.item.name = "tld";
    this.item.show();
  }

  show({ state, message }: Status): void {
    this.item.text = `$(${ICONS[state] ?? ICONS.idle}) tld`;
    this.item.tooltip = `tld: ${message}`; // a string, so never read as Markdown
    this.item.accessibilityInformation = { label: `tld is ${state}: ${message}` };
    this.item.backgroundColor =
      state === "error" ? new vscode.ThemeColor("statusBarItem.errorBackground") : undefined;
    this.item.command = vscode.workspace.isTrusted ? "tld.showOutput" : "workbench.trust.manage";
  }

  dispose(): void {
    this.item.dispose();
  }
}
