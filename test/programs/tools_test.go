package programs

var sshProgram = program{
	name: "OpenSSH", debianPackage: "openssh-server", load: "Commands, in one session", checked: "The session, and its shell's variables",
	files: append(inBin("bash", "id"), "usr/sbin/sshd", "usr/sbin/unix_chkpwd", "usr/lib/openssh", "usr/lib/*-linux-gnu/security"), tools: inBin("ssh"), port: 22,
	// Both images have the host key that Debian made, so it serves as the user's too.
	serve: `mkdir -p /run/sshd /root/.ssh; cat /etc/ssh/ssh_host_ed25519_key.pub >/root/.ssh/authorized_keys
		exec /usr/sbin/sshd -D -e`,
	prepare: `coproc ssh -T -i /etc/ssh/ssh_host_ed25519_key -o StrictHostKeyChecking=accept-new $SERVER bash 2>out
		ask() { echo "$1" >&${COPROC[1]}; read -r answer <&${COPROC[0]}; same "$answer" "$2"; }`,
	round:  `ask 'sleep 0.1; echo $((++n))' $((rounds + 1))`,
	verify: `ask 'echo $n' $rounds`,
}

var opensslProgram = program{
	name: "OpenSSL", debianPackage: "openssl", load: "`s_client`, in one TLS session with `s_server`", checked: "Every line is answered once",
	files: inBin("openssl"), tools: inBin("openssl"), port: 4433,
	serve: `cd /tmp; openssl req -config /etc/ssl/openssl.cnf -x509 -newkey ed25519 -noenc -subj /CN=server -keyout key -out certificate
		exec openssl s_server -rev -key key -cert certificate`,
	prepare: `coproc openssl s_client -quiet $SERVER:4433 2>out
		ask() { echo "$1" >&${COPROC[1]}; read -r answer <&${COPROC[0]}; same "$answer" "$2"; }`,
	round:  `for n in {0..9}; do ask "$((rounds % 10))-$n" "$n-$((rounds % 10))"; done; sleep 0.1`,
	verify: `ask done enod`,
}

var gitProgram = program{
	name: "Git", debianPackage: "git", load: "Pushing to `git daemon`, and cloning", checked: "Every commit once; `git fsck`",
	files: append(inBin("git"), gitFiles...), tools: append(inBin("git", "rm"), gitFiles...), port: 9418,
	serve:   `git init -q --bare -b main /srv/work; exec git daemon --base-path=/srv --export-all --enable=receive-pack`,
	prepare: `git init -q -b main work; git config --global user.name Client; git config --global user.email client@lab.local`,
	round: `head -c 20000 /dev/urandom >work/$((rounds % 10)); git -C work add .; git -C work commit -qm $rounds
		git -C work push git://$SERVER/work main >out 2>&1; rm -rf copy; git clone git://$SERVER/work copy >out 2>&1`,
	verify:  `same "$(git -C copy rev-parse HEAD)" "$(git -C work rev-parse HEAD)"`,
	inspect: `cd /srv/work; git fsck; [ $(git rev-list --count main) = $rounds ]`,
}

var gitFiles = []string{"usr/lib/git-core", "usr/share/git-core"}

// xz holds back a few blocks, so each round waits only for what the one before it sent.
var xzProgram = program{
	name: "xz", debianPackage: "xz-utils", load: "One stream, compressed on two threads and expanded again", checked: "The same bytes come back",
	files: inBin("xz", "nc", "mkfifo"), tools: inBin("stat", "tee"), port: 5000,
	serve:   `cd /tmp; mkfifo in out; nc -lk 5000 <out >in & exec 3>out; xz -T2 --block-size=16KiB <in | xz -d >&3`,
	prepare: `exec 3<>/dev/tcp/$SERVER/5000; : >back; cat <&3 >back &`,
	round: `head -c 150000 /dev/urandom | base64 | tee -a sent >&3
		until [ $(stat -c %s back) -ge $((rounds * 200000)) ]; do sleep 0.1; done; sleep 0.2`,
	verify: `cmp -n $(((rounds - 1) * 200000)) sent back`,
}
