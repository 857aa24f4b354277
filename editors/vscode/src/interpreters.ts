// Finds the Python that compiles a folder's kernels, and the command that starts the server.

import { PythonExtension } from "@vscode/python-extension";
import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import { promisify } from "node:util";
import * as vscode from "vscode";

// An unrelated package is also called tld, so this looks for the language server's.
const HAS_TLD = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('tld_lsp'))";

export interface Command {
  command: string;
  args: string[];
}

async function pythonExtension(): Promise<PythonExtension | undefined> {
  return PythonExtension.api().catch(() => undefined);
}

export async function onDidSelect(listener: () => void): Promise<vscode.Disposable | undefined> {
  return (await pythonExtension())?.environments.onDidChangeActiveEnvironmentPath(listener);
}

export async function interpreterFor(folder: vscode.Uri | undefined): Promise<string | undefined> {
  const stated = statedPath("interpreter", folder);
  const environments = stated ? undefined : (await pythonExtension())?.environments;
  const selected = environments?.getActiveEnvironmentPath(folder);
  const resolved = selected && (await environments?.resolveEnvironment(selected));
  return stated ?? resolved?.executable.uri?.fsPath;
}

export async function serverCommand(): Promise<Command | undefined> {
  const folders = vscode.workspace.workspaceFolders?.map((each) => each.uri) ?? [undefined];
  const stated = statedPath("path", folders[0]);
  if (stated) {
    return { command: stated, args: ["lsp"] };
  }
  for (const folder of folders) {
    const own = folder && path.join(folder.fsPath, ".venv/bin/python");
    for (const python of [await interpreterFor(folder), own]) {
      // -P keeps the working directory off the path, so that a folder named tld is not imported.
      if (python && (await succeeds(python, ["-P", "-c", HAS_TLD]))) {
        return { command: python, args: ["-P", "-m", "tld", "lsp"] };
      }
    }
  }
  const onPath = (process.env.PATH ?? "")
    .split(path.delimiter)
    .map((each) => path.join(each, "tld"))
    .find((each) => path.isAbsolute(each) && existsSync(each));
  return onPath ? { command: onPath, args: ["lsp"] } : undefined;
}

function statedPath(setting: string, folder: vscode.Uri | undefined): string | undefined {
  const root = folder?.fsPath ?? homedir();
  const stated = vscode.workspace
    .getConfiguration("tld", folder)
    .get(setting, "")
    .replace(/^~(?=\/)/, homedir)
    .replaceAll("${workspaceFolder}", () => root);
  return stated.includes("/") ? path.resolve(root, stated) : stated || undefined;
}

async function succeeds(command: string, args: string[]): Promise<boolean> {
  return promisify(execFile)(command, args, { timeout: 30_000 }).then(
    () => true,
    () => false,
  );
}
