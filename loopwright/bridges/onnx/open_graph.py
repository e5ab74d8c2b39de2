from loopwright.graph import Graph


def output_names(body):
    return [x.name for x in body.outputs]


class OpenGraph(Graph):
    def __init__(self, body, obstacle):
        from loopwright.errors import LoopwrightError

        raise LoopwrightError(f"{obstacle}. Pass shapes=.")
