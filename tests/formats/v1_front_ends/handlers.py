"""The handler of the tool in `shop.tb`."""


def post(line: str) -> str:
    with open("effects", "a") as file:
        file.write(f"{line}\n")
    return line.upper()
