// Read-only documents with the generated code, which follow the source's text and cursor.

import * as vscode from "vscode";

export type Stage = "tir" | "lowered" | "cuda";

export interface CodeRequest {
  uri: string;
  stage: Stage;
  line: number;
  kernel?: string;
}

export interface Code {
  kernel: string;
  specialization: string;
  text: string;
  lines: number[];
  stale: boolean;
}

const SCHEME = "tld";
const TITLES: Record<Stage, string> = { tir: "TIR", lowered: "Lowered TIR", cuda: "CUDA" };
const STAGES = Object.keys(TITLES) as Stage[];

const uriOf = (stage: Stage) => vscode.Uri.from({ scheme: SCHEME, path: `/${TITLES[stage]}` });
const stageOf = (uri: vscode.Uri) => STAGES.find((each) => `${uriOf(each)}` === `${uri}`);

export class Panes implements vscode.TextDocumentContentProvider, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<vscode.Uri>();
  readonly onDidChange = this.changed.event;
  private readonly shown = new Map<Stage, Code | null>();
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
    vscode.window.onDidChangeTextEditorSelection((event) => this.follow(event.textEditor)),
    vscode.window.onDidChangeActiveTextEditor((editor) => this.follow(editor)),
    vscode.window.onDidChangeVisibleTextEditors(() => this.update()),
    vscode.workspace.onDidChangeTextDocument((event) => this.mark(stageOf(event.document.uri))),
  ];

  constructor(private readonly ask: (request: CodeRequest) => Promise<Code | null>) {}

  provideTextDocumentContent(uri: vscode.Uri): string {
    const stage = stageOf(uri);
    const code = stage && this.shown.get(stage);
    const comment = stage === "cuda" ? "//" : "#";
    if (!code) {
      return `${comment} tld has no code for this kernel yet.\n`;
    }
    const title = `${code.kernel} with ${code.specialization}`.replace(/\s+/g, " ");
    return `${comment} ${code.stale ? "The last good build of " : ""}${title}\n${code.text}`;
  }

  /** Without a kernel, the cursor says which. */
  async open(stage: Stage, uri?: string, kernel?: string): Promise<void> {
    this.follow(vscode.window.activeTextEditor);
    if (uri && kernel) {
      this.place = { uri, kernel, line: -1 };
    }
    await this.load(stage);
    const document = await vscode.workspace.openTextDocument(uriOf(stage));
    // Languages of its own keep Python's and C++'s checkers away from generated code.
    await vscode.languages.setTextDocumentLanguage(
      document,
      stage === "cuda" ? "tld-cuda" : "tld-tir",
    );
    const other = vscode.window.visibleTextEditors.find((each) => stageOf(each.document.uri));
    await vscode.window.showTextDocument(document, {
      viewColumn: other?.viewColumn ?? vscode.ViewColumn.Beside,
      preserveFocus: true,
      preview: false,
    });
    this.mark(stage);
  }

  update(): void {
    for (const stage of STAGES.filter((each) => this.editors(each).length)) {
      void this.load(stage);
    }
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private follow(editor: vscode.TextEditor | undefined): void {
    if (editor?.document.languageId === "python" && editor.document.uri.scheme === "file") {
      const [uri, line] = [`${editor.document.uri}`, editor.selection.active.line];
      if (uri !== this.place?.uri || line !== this.place.line) {
        this.place = { ...this.place, uri, line };
        this.update();
      }
    }
  }

  private async load(stage: Stage): Promise<void> {
    if (!this.place) {
      this.follow(vscode.window.activeTextEditor);
      return;
    }
    const request = { ...this.place, stage };
    this.asked.set(stage, request);
    const code = await this.ask(request);
    if (this.asked.get(stage) !== request) {
      return;
    }
    const before = this.provideTextDocumentContent(uriOf(stage));
    const moved = `${this.shown.get(stage)?.lines}` !== `${code?.lines}`;
    // In a file without kernels, such as a test, the last kernel's code stays up.
    this.shown.set(stage, code ?? this.shown.get(stage) ?? null);
    this.place.kernel = code?.kernel ?? this.place.kernel;
    if (this.provideTextDocumentContent(uriOf(stage)) !== before) {
      this.changed.fire(uriOf(stage));
    }
    this.mark(stage, moved && code !== null);
  }

  private editors(stage: Stage): vscode.TextEditor[] {
    return vscode.window.visibleTextEditors.filter((each) => stageOf(each.document.uri) === stage);
  }

  private mark(stage: Stage | undefined, reveal = true): void {
    if (!stage) {
      return;
    }
    // The title comes before the code.
    const ranges = (this.shown.get(stage)?.lines ?? []).map(
      (line) => new vscode.Range(line + 1, 0, line + 1, 0),
    );
    for (const editor of this.editors(stage)) {
      editor.setDecorations(this.highlight, ranges);
      if (reveal && ranges[0]) {
        editor.revealRange(ranges[0], vscode.TextEditorRevealType.InCenterIfOutsideViewport);
      }
    }
  }
}
