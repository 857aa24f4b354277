# It needs the project's own packages, so it runs the tld that is installed beside them.
- id: tld-check
  name: tld check
  description: Lower the TileLang and TVMScript kernels, and report what is wrong with them
  entry: tld check --format concise
  language: system
  types: [python]
  # An edit to a helper or a test can break any kernel, and the unchanged ones cost little.
  pass_filenames: false
  require_serial: true
