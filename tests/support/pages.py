"""A cell's outputs as JupyterLab keeps them, from the messages that a kernel sent."""

MOST_VISIBLE = 50


def outputs_of(messages):
    """Each is a mime bundle. A run of one stream is one output, whose text is under "text/plain"."""
    outputs, places, clears_next = [], {}, False
    for message in messages:
        kind, content = message["msg_type"], message["content"]
        name = (content.get("transient") or {}).get("display_id")
        if kind == "clear_output":
            clears_next = content["wait"]
            if not clears_next:
                outputs = []
        elif kind == "update_display_data":
            for index in places.get(name, ()):  # by position, which JupyterLab does not forget at a clearing
                outputs[index] = content["data"]
        elif kind in ("stream", "display_data", "execute_result", "error"):
            if clears_next:
                outputs, clears_next = [], False
            _add(outputs, kind, content)
            if name:
                places.setdefault(name, []).append(len(outputs) - 1)
    return outputs


def _add(outputs, kind, content):
    if kind == "error":
        outputs.append({"text/plain": "\n".join(content["traceback"])})
    elif kind != "stream":
        outputs.append(content["data"])
    elif outputs and outputs[-1].get("stream") == content["name"]:
        outputs[-1]["text/plain"] += content["text"]
    else:
        outputs.append({"stream": content["name"], "text/plain": content["text"]})


def visible_lines(messages):
    texts = [output.get("text/plain", "") for output in outputs_of(messages)[:MOST_VISIBLE]]
    return [line for text in texts for line in text.splitlines()]
