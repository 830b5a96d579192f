def run() -> None:
    raise NotImplementedError
