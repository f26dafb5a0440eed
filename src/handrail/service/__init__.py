"""One loaded model behind one interface, which the handler, the server and the commands all use."""
