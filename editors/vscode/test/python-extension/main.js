// A folder's selected interpreter is the path in its file `.selected`.

const fs = require("node:fs");
const vscode = require("vscode");

exports.activate = () => {
  const changed = new vscode.EventEmitter();
  vscode.workspace.createFileSystemWatcher("**/.selected").onDidChange(() => changed.fire({}));
  return {
    environments: {
      onDidChangeActiveEnvironmentPath: changed.event,
      getActiveEnvironmentPath: (folder) => ({
        path: fs.readFileSync(`${folder.fsPath}/.selected`, "utf8"),
      }),
      resolveEnvironment: async ({ path }) => ({ executable: { uri: vscode.Uri.file(path) } }),
    },
  };
};
