"""A client for any server with OpenAI's protocol, through which `bench` and `eval` send a data set's rows."""
