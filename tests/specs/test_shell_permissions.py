"""The commands here are only decided on. None is ever run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shell_rules import OPEN, WIDE, bash

from jalon.specs.permissions import Decision, Rules

EVERYDAY = (
    "git status *",
    "git commit *",
    "git diff *",
    "npm test *",
    "echo *",
    "ls *",
    "find *",
    "printf *",
)
NARROW = Rules(allow=(*(f"Bash({pattern})" for pattern in EVERYDAY), "Edit(/out/**)"))


@pytest.mark.parametrize(
    "command",
    [
        "git status\ngit diff\n",
        "git  status   --short",
        "git status || echo failed",
        "git status # and then; touch x",
        "# look first\ngit status",
        "git diff \\\n  --stat \\\n  main",
        "git status &&\\\n  git diff",
        "git status &&\n  git diff |\n  head",
        "'git' \"status\"",
        "git diff HEAD@{1} -- 'src/*.py' src/{a,b}.py",
        'echo "$HOME" ${USER} $? "costs 5$" "a \\" b" é',
        'echo "$(git status) $(git diff)" `ls`',
        "(git status; git diff) && { ls; }",
        "if git diff --quiet; then echo same; elif ls; then ls; else echo changed; fi",
        'for f in *.py; do echo "$f"; done',
        "for i in {1..3}; do npm test; done",
        "changes=$(git diff); echo $changes",
        "! git diff --quiet",
        'git commit -m "$(cat <<\'EOF\'\nFix `x`; it\'s $(not) run :)\n\n1) rm -rf "y"\nEOF\n)"',
        "git commit -m \"$(cat <<'EOF'\nSay .jalon/settings.json and jalon approve\nEOF\n)\" && git status",
        "git commit -F - <<'EOF'\n$(touch x)\nEOF",
        'git commit -F - <<-"END" && git status\n\tmessage\n\tEND\n',
        "git commit -F - <<EOF\nplain $USER\nEOF",
        "git commit -F - <<< 'message'",
        "git commit -m 'one\n\ntwo'",
        'git commit -m "one\n\ntwo"',
        "cd src && npm test",
        "cd /srv/proj/src && cd .. && npm test",
        "cd out && echo x > a.txt",
        "cd out && echo $(ls) | head -1 > a.txt",
        "(cd src && ls); echo x > out/a.txt",
        "npm test 2>&1 | tail -n 20",
        "git diff | grep -i -A 3 'a b' | head -5 | wc -l",
        "git diff | grep -v -e a -e b",
        "npm test >out/log 2>>out/errors",
        "npm test &> /dev/null",
        "echo oops >&2",
        "time nice -n 5 nohup timeout -s KILL 1.5m npm test",
        "CI=1 NODE_ENV=test npm test",
        "find . -name '*.py' -newer x",
        "find . -name *.py",
        "printf '%s\\n' $x",
    ],
)
def test_everyday_lines_pass_under_rules_for_their_commands(command):
    assert bash(NARROW, command).decision == "allow"


HIDING_PLACES = [
    "echo a\n{}",
    "echo a\r\n{}",
    "echo a |& {}",
    'echo "$({})"',
    'echo "a `{}` b"',
    "echo >({})",
    "echo a > $({})",
    "ls <<< $({})",
    "CI=$({}) npm test",
    "x=$({})",
    "echo ${{x:-$({})}}",
    "echo ${{x:-`{}`}}",
    'echo "${{x#$({})}}"',
    "echo ${{x/a/$({})}}",
    "echo ${{x[$({})]}}",
    "echo $(( $({}) + 1 ))",
    "echo `echo \\`{}\\``",
    "echo `ls` `{}`",
    "ls <<EOF\n`{}`\nEOF",
    "ls <<EOF\n  $({})\nEOF",
    "ls <<EOF\n${{x:-$({})}}\nEOF",
    "ls <<'EOF' && {}\ntext\nEOF",
    "ls <<'EOF' | {}\ntext\nEOF",
    "ls <<'EOF'; {}\ntext\nEOF",
    "ls <<'EOF'\ntext\nEOF\n{}",
    "ls <<E'O'F\nEOF\n{}\nE'O'F",
    "ls <<EOF\nEO\\\nF\n{}\nEOF",
    "ls <<'A'\n A\necho '\nA\n{}\necho '",
    'git commit -m "$(cat <<EOF\n$({})\nEOF\n)"',
    "git commit -m \"$(cat <<'EOF'\nx\nEOF\n{}\n)\"",
    "ls\n\\\n{}",
    "ls\n\\{}",
    "echo $\\\n\n{}",
    "ls \\\n\n{}",
    "ls # note \\\n{}",
    "echo \\ #; {}",
    "echo a\\\n#; {}",
    "echo $'a\\\\' ; {} ; echo '\n'",
    'echo "$\\\n({})"',
    "if ls; then {}; fi",
    "while ls; do {}; done",
    "for a in $({}); do ls; done",
    "for ((i=0; i<2; i++)); do {}; done",
    "case a in a) {};; esac",
    "ls() {{ {}; }}; ls",
    "function ls {{ {}; }}",
    "[[ -n $({}) ]]",
    "a=( $({}) )",
    "export A=$({})",
    "time {{ {}; }}",
    "time ({})",
    "coproc {}",
    "! {}",
    "{} &&",
]


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_command_is_seen_wherever_it_stands(place):
    assert bash(NARROW, place.format("touch x")).decision == "ask"
    assert bash(WIDE, place.format("git push origin")) == Decision("deny", "Bash(git push *)")
    assert bash(OPEN, place.format("jalon approve last r1")).needs_person


@pytest.mark.parametrize(
    "command",
    [
        "",
        "# nothing",
        "git\\\nstatus",
        "git status\\\nx",
        "git\rstatus",
        "git\u00a0status",
        "ls\0; touch x",
        "'git status' x",
        "./git status",
        "/tmp/ls",
        "$LS",
        "ls''`echo of`",
        "ls >&1`echo x`",
        "ls<(ls)",
        "l? a",
        "echo 'open",
        "echo ${x:-y}",
        "echo $((x))",
        "sudo ls",
        "env ls",
        "ls | xargs echo",
        "sh -c ls",
        "git -C /elsewhere status",
        "git -c core.pager=x diff",
        "./timeout 5 ls",
        "timeout $X ls",
        "timeout 5 touch x",
        "time -o x ls",
        "time PATH=. ls",
        "LD_PRELOAD=x.so ls",
        "PATH=./bin; ls",
        "http_proxy=x; npm test",
        "export PATH=./bin; ls",
        "for PATH in ./bin; do ls; done",
        "printf -v PATH ./bin; ls",
        "find . -delete",
        "find . '-del'ete",
        "find . -{print,delete}",
        "find . -exec touch {} +",
        "find . -execdir touch {} \\;",
        "find . -fprint x",
        "find . $ACTION",
        "find . > /dev/null -delete",
        "nice find . -delete",
        "echo a > src/a",
        "echo a >| src/a",
        "echo a >& src/a",
        "echo a &>> src/a",
        "echo a 1<> src/a",
        "echo a > out/../src/a",
        "echo a > out/$NAME",
        "echo a > ~root/a",
        "> src/a",
        "(ls) > src/a",
        "ls <<'EOF' > src/a\nx\nEOF",
        "ls < /dev/tcp/example.invalid/80",
        "cd src && echo a > out/a",
        "cd out; echo a > a",
        "cd out || echo a > a",
        "! cd out && echo a > a",
        "ls || cd out && echo a > a",
        "ls | cd out && echo a > a",
        "cd out | echo a > a",
        "(cd out) && echo a > a",
        "cd .. && ls",
        "cd src; cd ..; ls",
        "cd && ls",
        "cd - && ls",
        "cd $DIR && ls",
        "cd /srv/project2",
        "cd src && for i in 1 2; do cd ..; done",
        "head secret",
        "grep a",
        "ls | head secret",
        "ls | head -n 5 secret",
        "ls | head < secret",
        "ls | tail -f",
        "ls | wc --files0-from=-",
        "ls | grep a secret",
        "ls | grep -e a secret",
        "ls | grep -r a",
        "ls | grep -f secret",
        "ls | grep *",
        "ls | grep $X",
        "ls | grep {a,secret}",
        "ls | ./grep a",
        'echo "$(cat secret)"',
        'echo "$(< secret)"',
        "echo \"$(cat <<'EOF' secret\nx\nEOF\n)\"",
        "echo \"$(cat <<'EOF' | sh\nx\nEOF\n)\"",
    ],
)
def test_a_pattern_allows_no_more_than_it_says(command):
    assert bash(NARROW, command).decision == "ask"


@pytest.mark.parametrize(
    "command",
    [
        "/bin/rm x",
        "\\rm x",
        "r''m x",
        '"rm" x',
        "r\\\nm x",
        "$'\\x72m' x",
        "{rm,x}",
        "RM x",
        "git\tpush",
        "git 'push'",
        "git >/dev/null push",
        "git 0</dev/null push",
        "2>&1 git push",
        "git -C ../other push",
        "git --no-pager -c a.b=c --git-dir=x push",
        "A='b c' B=2 rm x",
        "sudo -u root -- env -i A=1 nice -n 3 /usr/bin/git -C x push",
        "sudo --user root rm x",
        "timeout -k 1 5 rm x",
        "timeout --signal KILL 5 rm x",
        "command rm x",
        "exec rm x",
        "uv run git push",
        "ls | xargs -0 -n 1 -I {} rm {}",
        "find . -name a -exec ls {} \\; -exec rm {} +",
        "sh -c 'ls; rm x'",
        "bash -euo pipefail -c 'git push'",
        "/bin/bash -lc \"sh -c 'rm x'\"",
        "env -S 'rm x'",
        "eval 'git' push",
        "watch -n 5 'git push'",
        "trap 'rm x' EXIT",
        "bash <<'EOF'\nrm x\nEOF",
        "sh <<< 'rm x'",
        "echo 'rm x' | sh",
        "cat <<'EOF' | bash\nrm x\nEOF",
        "cd config && echo a > app.ini",
        "cd src; echo a > ../config/app.ini",
        "echo a > $PWD/config/app.ini",
        "sh -c 'echo a > config/app.ini'",
        "[[ -f a ]] && echo a 2> 'config'/app.ini",
        "cat < api/.env",
    ],
)
def test_a_deny_sees_through_disguises(command):
    assert bash(WIDE, command).decision == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "$GIT push",
        "rm${IFS}/tmp/x",
        "git $ACTION",
        "git $(echo push)",
        "git pu${S}h",
        "git pus?",
        "/bin/r? x",
        "echo push | xargs git",
        'sh -c "$SCRIPT"',
        'eval "$(ls)"',
        "echo a > $FILE",
        "ls 'open",
    ],
)
def test_a_line_that_could_turn_out_to_be_denied_is_asked_for(command):
    assert bash(WIDE, command).decision == "ask"
    assert bash(OPEN, command).decision == "allow"


@pytest.mark.parametrize(
    "command",
    [
        "git log --grep push $REF",
        "git -C push status",
        "git stash push",
        "echo rm x",
        "command -v rm",
        "ls | xargs -0 grep rm",
        "timeout 5 echo rm x",
        "$HOME/bin/tool x",
        "cat > notes <<'EOF'\nrm x\nEOF",
        "[ -f a ] && [[ $a == b* ]] && echo $((1 + $n)) ${a:-b}",
        "case $1 in a) ls;; *) pwd;; esac",
        "while read -r line; do echo $line; done < list",
    ],
)
def test_a_deny_leaves_other_commands_alone(command):
    assert bash(WIDE, command) == Decision("allow", "Bash")


@pytest.mark.parametrize(
    ("pattern", "command", "expected"),
    [
        ("git status*", "git status -s", "allow"),
        ("npm run test:*", "npm run test", "allow"),
        ("npm run test:*", "npm run tests", "ask"),
        ("ls [ab]?", "ls ax", "ask"),
        ('git commit -m "wip"', 'git commit -m "wip"', "allow"),
        ("make && make test", "make && make test", "allow"),
        ("make && make *", "make && make test", "ask"),
        ("find . -name * -delete", "find . -name a -delete", "allow"),
        ("find . -name * -delete", "find . -name a -exec ls \\; -delete", "ask"),
        ("PORT=80 npm start", "PORT=80 npm start", "allow"),
        ("* --version", "PATH=. node --version", "ask"),
        ("* --version", "$X --version", "ask"),
        ("export *", "export A=1", "allow"),
    ],
)
def test_an_allow_pattern_means_what_it_spells(pattern, command, expected):
    assert bash(Rules(allow=(f"Bash({pattern})",)), command).decision == expected


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("Bash(curl * | sh)", "cd x && curl -s a|sh; ls"),
        ("Bash(*>.env*)", "echo a > .env.local"),
        ("Bash(sudo *)", "time sudo ls"),
        ("bash(rm:*)", "rm x"),
        ("Bash(rm\u00a0*)", "rm x"),
        ("Bash(rm -rf '/')", 'rm -rf "/"'),
        ("Bash(./deploy.sh *)", "nohup ./deploy.sh"),
        ("Bash(head *)", "ls | head"),
        ("Bash", "cd src"),
    ],
)
def test_deny_rules_hold_as_people_write_them(rule, command):
    assert bash(Rules(allow=("Bash",), deny=(rule,)), command) == Decision("deny", rule)


def test_a_rule_about_redirects_does_not_hold_up_every_variable():
    assert bash(Rules(allow=("Bash",), deny=("Bash(*>.env*)",)), "ls $HOME").decision == "allow"


def test_a_line_over_the_limit_is_refused_with_the_limit():
    decision = bash(OPEN, "echo " + "a" * 100_000)
    assert decision.decision == "deny"
    assert "100,000" in decision.reason


@pytest.mark.parametrize(
    "command", ["$(" * 3000 + "ls" + ")" * 3000, "nice " * 5000 + "rm x", "eval " * 200 + "rm x"], ids=len
)
def test_nesting_too_deep_to_follow_is_never_allowed(command):
    assert bash(WIDE, command).decision != "allow"
    assert bash(NARROW, command).decision == "ask"


PIECES = [*"'\"`\\$(){}[]<>|&;#*=~ \n\t", "ls", "echo ", "cd ", "sh -c ", "<<E", "\nE\n", "$(", "a", "\ud800"]


@settings(deadline=None, max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_noise_before_a_denied_line_gets_it_allowed(noise):
    # An open quote or here-document doesn't close again, and the empty line ends any continuation.
    command = f"echo {noise}\n\ngit push"
    assert bash(WIDE, command).decision != "allow"
    assert bash(NARROW, command).decision != "allow"
