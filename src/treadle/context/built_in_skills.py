"""The skills that every thread has. A skill of the same name, the user's or the project's, takes their place."""

from treadle.context.skill_file import Skill

INIT = """\
Write AGENTS.md at the root of the project, for an agent that has never seen it. If the file exists, improve it, and \
keep what its authors wrote.

1. Read the README, the build and CI files, any other agent instructions, and a sample of the code and tests.
2. Find the commands that build, test (all tests, and one), lint and format. Run those that are safe, to check them.
3. Record those commands, the layout in a few lines, the conventions that no tool enforces, and the traps.

Stay under 60 lines. Leave out general advice, and whatever a glance at the tree would show."""

REVIEW = """\
Review the changes that the user names, or else the uncommitted ones, untracked files included. Change nothing.

1. Read the whole diff, then enough of the callers and tests to know what each change affects.
2. Look for wrong results, lost data, security holes, races, broken callers, and new behaviour with no test.
3. Confirm each suspicion in the code, or by running it. Drop what you cannot confirm, and what predates the change.

Report the worst first. For each, give `path:line`, the input that triggers it, what goes wrong, and the fix. \
Leave out matters of taste. If you found nothing, say so, and say what you checked."""

COMMIT = """\
Commit the work that the user names, or else the work of this thread.

1. Read `git status` and the diff, and `git log` for the style of messages.
2. Stage by path only what belongs to this change. Leave out secrets, build output and unrelated edits.
3. Write a short imperative subject, and a body that says why. Make separate commits for separate changes.
4. If a hook fails, fix the cause and commit again. Do not skip hooks, amend or push unless the user asked.

Report each commit's hash and subject, and anything left uncommitted."""

BUILT_IN = (
    Skill("init", "Write the project's AGENTS.md", INIT),
    Skill("review", "Review changes for faults", REVIEW),
    Skill("commit", "Make a git commit", COMMIT),
)
