def run(desk, line):
    desk.say(line)


def command_options(desk):
    return []
