// Shows the generated code in read-only documents that follow the source's text and cursor.

import * as path from "node:path";
import * as vscode from "vscode";

export type Stage = "tir" | "lowered" | "cuda" | "sass";

export interface CodeRequest {
  uri: string;
  stage: Stage;
  line: number;
  kernel?: string;
}

export interface Code {
  file: string;
  kernel: string;
  title: string;
  text: string;
  lines: number[];
  focus: number | null;
  stale: boolean;
}

interface OpenPane {
  stage: Stage;
  viewColumn: vscode.ViewColumn;
}

// Languages of its own keep Python's and C++'s checkers away from generated code.
const STAGES: Record<Stage, { title: string; language: string; comment: string }> = {
  tir: { title: "TIR", language: "tld-tir", comment: "#" },
  lowered: { title: "Lowered TIR", language: "tld-tir", comment: "#" },
  cuda: { title: "CUDA", language: "tld-cuda", comment: "//" },
  sass: { title: "SASS", language: "tld-cuda", comment: "//" },
};
const ALL = Object.keys(STAGES) as Stage[];
const SCHEME = "tld";
const OPEN_PANES = "openPanes";
const BESIDE_THE_WORK = { preserveFocus: true, preview: false };

const uriOf = (stage: Stage) =>
  vscode.Uri.from({ scheme: SCHEME, path: `/${STAGES[stage].title}` });
const stageOf = (uri: vscode.Uri) => ALL.find((each) => `${uriOf(each)}` === `${uri}`);
const isSource = (editor: vscode.TextEditor | undefined): editor is vscode.TextEditor =>
  editor?.document.languageId === "python" && editor.document.uri.scheme === "file";

export class Panes implements vscode.TextDocumentContentProvider, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<vscode.Uri>();
  readonly onDidChange = this.changed.event;
  private readonly shown = new Map<Stage, Code | null>();
  private readonly provided = new Map<Stage, string>();
  private readonly asked = new Map<Stage, CodeRequest>();
  private place?: Omit<CodeRequest, "stage">;
  private readonly highlight = vscode.window.createTextEditorDecorationType({
    isWholeLine: true,
    backgroundColor: new vscode.ThemeColor("editor.wordHighlightStrongBackground"),
    overviewRulerColor: new vscode.ThemeColor("editorOverviewRuler.rangeHighlightForeground"),
  });
  private readonly subscriptions = [
    this.changed,
    this.highlight,
    vscode.workspace.registerTextDocumentContentProvider(SCHEME, this),
    vscode.window.registerFileDecorationProvider({
      onDidChangeFileDecorations: this.changed.event,
      provideFileDecoration: (uri) => this.badge(stageOf(uri)),
    }),
    vscode.workspace.onDidOpenTextDocument(setLanguage),
    vscode.window.onDidChangeTextEditorSelection((event) => this.follow(event.textEditor)),
    vscode.window.onDidChangeActiveTextEditor((editor) => this.follow(editor)),
    vscode.window.onDidChangeVisibleTextEditors(() => this.update()),
    vscode.window.tabGroups.onDidChangeTabs(() => this.memory.update(OPEN_PANES, openPanes())),
    vscode.workspace.onDidChangeTextDocument((event) => this.mark(stageOf(event.document.uri))),
  ];

  constructor(
    private readonly ask: (request: CodeRequest) => Promise<Code | null>,
    private readonly memory: vscode.Memento,
  ) {}

  /** Reopens the panes after a reload, when VS Code restores only the tabs of real files. */
  async reopen(): Promise<void> {
    for (const { stage, viewColumn } of this.memory.get<OpenPane[]>(OPEN_PANES, [])) {
      await vscode.window.showTextDocument(uriOf(stage), { viewColumn, ...BESIDE_THE_WORK });
    }
  }

  provideTextDocumentContent(uri: vscode.Uri): string {
    const stage = stageOf(uri);
    if (!stage) {
      return "";
    }
    const content = this.content(stage);
    this.provided.set(stage, content);
    return content;
  }

  /** Opens a pane for a kernel, by default the one at the cursor. */
  async open(stage: Stage, uri?: string, kernel?: string): Promise<void> {
    this.follow(vscode.window.activeTextEditor);
    if (uri && kernel) {
      this.place = { uri, kernel, line: -1 };
    }
    await this.load(stage);
    const other = vscode.window.visibleTextEditors.find((each) => stageOf(each.document.uri));
    await vscode.window.showTextDocument(uriOf(stage), {
      viewColumn: other?.viewColumn ?? vscode.ViewColumn.Beside,
      ...BESIDE_THE_WORK,
    });
    this.mark(stage);
  }

  update(): void {
    for (const stage of ALL.filter((each) => this.editors(each).length)) {
      void this.load(stage);
    }
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private content(stage: Stage): string {
    const { title, comment } = STAGES[stage];
    const code = this.shown.get(stage);
    const file = this.place && path.basename(vscode.Uri.parse(this.place.uri).path);
    const heading = code
      ? `${code.stale ? "STALE, the last good build of " : ""}${code.file}:${code.kernel}, ${code.title}`
      : `tld has no ${title} for ${file ? `this place in ${file}` : "any open file"}.`;
    return `${comment} ${heading.replace(/\s+/g, " ")}\n${code?.text ?? ""}`;
  }

  /** Marks the tab of a stale pane, whose heading may have scrolled out of sight. */
  private badge(stage: Stage | undefined): vscode.FileDecoration | undefined {
    const warning = new vscode.ThemeColor("list.warningForeground");
    const isStale = stage && this.shown.get(stage)?.stale;
    return isStale ? new vscode.FileDecoration("!", "Stale: the last good build", warning) : undefined;
  }

  private follow(editor: vscode.TextEditor | undefined): void {
    if (isSource(editor)) {
      const [uri, line] = [`${editor.document.uri}`, editor.selection.active.line];
      if (uri !== this.place?.uri || line !== this.place.line) {
        this.place = { ...this.place, uri, line };
        this.update();
      }
    }
  }

  private async load(stage: Stage): Promise<void> {
    if (!this.place) {
      // After a reload of the window, the pane itself may have the focus.
      const { activeTextEditor, visibleTextEditors } = vscode.window;
      return this.follow([activeTextEditor, ...visibleTextEditors].find(isSource));
    }
    const request = { ...this.place, stage };
    this.asked.set(stage, request);
    const code = await this.ask(request);
    if (this.asked.get(stage) !== request) {
      return;
    }
    const moved = this.shown.get(stage)?.focus !== code?.focus;
    this.shown.set(stage, code);
    this.place.kernel = code?.kernel ?? this.place.kernel;
    if (this.content(stage) !== this.provided.get(stage)) {
      this.changed.fire(uriOf(stage));
    }
    this.mark(stage, moved);
  }

  private editors(stage: Stage): vscode.TextEditor[] {
    return vscode.window.visibleTextEditors.filter((each) => stageOf(each.document.uri) === stage);
  }

  private mark(stage: Stage | undefined, reveal = true): void {
    if (!stage) {
      return;
    }
    const code = this.shown.get(stage);
    // The heading comes before the code.
    const rangeOf = (line: number) => new vscode.Range(line + 1, 0, line + 1, 0);
    for (const editor of this.editors(stage)) {
      editor.setDecorations(this.highlight, (code?.lines ?? []).map(rangeOf));
      if (reveal && typeof code?.focus === "number") {
        const where = vscode.TextEditorRevealType.InCenterIfOutsideViewport;
        editor.revealRange(rangeOf(code.focus), where);
      }
    }
  }
}

function openPanes(): OpenPane[] {
  const tabs = vscode.window.tabGroups.all.flatMap((group) => group.tabs);
  return tabs.flatMap(({ input, group }) => {
    const stage = input instanceof vscode.TabInputText && stageOf(input.uri);
    return stage ? [{ stage, viewColumn: group.viewColumn }] : [];
  });
}

function setLanguage(document: vscode.TextDocument): void {
  const stage = stageOf(document.uri);
  if (stage && document.languageId !== STAGES[stage].language) {
    void vscode.languages.setTextDocumentLanguage(document, STAGES[stage].language);
  }
}
