"""Tables. A reader gives a `Sheet`; sheets give summaries; summaries merge into the preparation's `Table`."""
