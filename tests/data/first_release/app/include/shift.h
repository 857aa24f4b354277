extern "C" float shift() { return 0.5f; }
