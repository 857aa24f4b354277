"""Every use of a name that TileLang does not document. A test fails when one of them moves."""
