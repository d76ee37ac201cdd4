package programs

// The programs here keep children, and must go on knowing them.

var jupyterProgram = program{
	name: "Jupyter kernel", debianPackage: "python3-ipykernel", load: "Cells, through `jupyter_client`",
	checked: "Variables; every cell is saved in the history's database; an interrupt reaches the kernel",
	files:   append(python("*"), "usr/bin/sqlite3"), source: "cells.py", port: 5000,
	serve:   `exec python3 /cells.py`,
	prepare: prepareDialogue + `ask 'n = 0; n' 0`,
	round:   `ask 'n += 1; n' $((rounds + 1)); sleep 0.1`,
	verify: `ask 'print(flush=True); __import__("time").sleep(9999)' KeyboardInterrupt
		ask 'len(list(get_ipython().history_manager.search("n += *")))' $rounds`,
	inspect: `[ $(sqlite3 -cmd '.timeout 9999' ~/.ipython/profile_default/history.sqlite "select count(*) from history where source like 'n += %'") = $rounds ]`,
}

var jcmdProgram = program{
	name: "JVM, with jcmd", debianPackage: "openjdk-21-jdk-headless", load: "`ab`; `jcmd` before and after each move",
	checked: "`jcmd` lists it and attaches; it sees its child alive, and can end it",
	files:   append(inBin("java", "jcmd", "curl"), "usr/lib/jvm/java-21-*/bin", "usr/lib/jvm/java-21-*/conf", "usr/lib/jvm/java-21-*/lib"),
	source:  "Parent.java", tools: httpTools, port: 8080,
	serve:   `exec java /Parent.java`,
	prepare: prepareCounter, round: abRound, verify: verifyCounter,
	visit:   `jcmd -l | grep '^1 .*Parent'; jcmd 1 Thread.print | grep HTTP-Dispatcher`,
	inspect: `[ "$(curl -fsS 127.0.0.1:8080/end)" = 143 ]`,
}

var supervisorProgram = program{
	name: "Supervisor", debianPackage: "supervisor", load: "Signalling one child and restarting another, by XML-RPC",
	checked: "Every signal arrives once; `supervisorctl` on its Unix socket stops a child from before the moves",
	files:   append(python("*"), "usr/bin/supervisord", "usr/bin/supervisorctl", "var/log/supervisor"), tools: inBin("curl"), port: 9001,
	serve: `echo 'trap "echo got \$((n += 1))." USR1; sleep 99999 & echo ready.; while :; do wait || :; done' >/tmp/count
		printf '%s\n' '[inet_http_server]' "port=$IP:9001" '[program:counter]' 'command=sh /tmp/count' \
			'[program:passing]' 'command=sleep 99999' >/etc/supervisor/conf.d/children.conf
		exec supervisord --nodaemon -c /etc/supervisor/supervisord.conf`,
	prepare: `call() { curl -fsS http://$SERVER:9001/RPC2 >out -d "<methodCall><methodName>supervisor.$1</methodName><params>$(
			printf '<param><value>%s</value></param>' "${@:2}")</params></methodCall>"; if grep faultString out; then false; fi; }
		await() { until call readProcessStdoutLog counter '<int>0</int>' '<int>0</int>'; grep -qF "$1" out; do sleep 0.1; done; }; await ready.`,
	round:   `call signalProcess counter USR1; await "got $((rounds + 1))."; call stopProcess passing; call startProcess passing`,
	verify:  `await "got $rounds."; same "$(grep -c got out)" $rounds`,
	visit:   `supervisorctl status counter | grep RUNNING`,
	inspect: `counter=$(supervisorctl pid counter); [ -e /proc/$counter ]; supervisorctl stop counter; [ ! -e /proc/$counter ]`,
}

var psutilProgram = program{
	name: "psutil", debianPackage: "python3-psutil", load: "Listing, suspending, resuming and replacing children",
	checked: "Children from before and after the move are running, with the same start times, and take signals",
	files:   python("psutil"), source: "family.py", port: 5000,
	serve:   `exec python3 /family.py`,
	prepare: prepareDialogue, round: `ask tend 4; sleep 0.1`, verify: `ask tend 4`,
}

var tmuxProgram = program{
	name: "tmux", debianPackage: "tmux", load: "Typing into a shell, from a control client", checked: "The shell's variables; every line in the scrollback",
	files: append(inBin("tmux", "bash", "nc", "mkfifo", "id"), "usr/share/terminfo/t", "usr/lib/locale/C.utf8"), port: 5000,
	serve: `cd /tmp; mkfifo in out; nc -lk 5000 <out >in & exec tmux -C new-session >out <in`,
	prepare: `exec 3<>/dev/tcp/$SERVER/5000
		await() { seen=; until [[ $seen = *"$1"* ]]; do read -r line <&3; seen+=${line#%output %0 }; done; }`,
	round:  `echo "send-keys 'echo line-\$((++n)).' Enter" >&3; await "line-$((rounds + 1))."; sleep 0.3`,
	verify: `echo 'capture-pane -p -S - ; display -p finished' >&3; await finished; grep -oE 'line-[0-9]+' <<<"$seen" | cmp - <(seq -f line-%g $rounds)`,
}
