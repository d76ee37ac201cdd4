# Waits for the pod's first resume, and from that moment on keeps Redis saving.
# The uptime leaves out a pause, and the time of day does not. Both are read in hundredths of a second.
read_skew() {
	while
		read -r before _ </proc/uptime; real=${EPOCHREALTIME/./}; read -r after _ </proc/uptime
		[ "$before" != "$after" ]
	do :; done
	skew=$((real / 10000 - 10#${before/./}))
}

until exec 3<>/dev/tcp/127.0.0.1/6379; do sleep 0.1; done 2>/dev/null
read_skew
while last=$skew; read_skew; do
	if ((skew - last > 3 || last - skew > 3)); then
		saving=yes
		echo resumed >>/tmp/resumes
	fi
	[ -z "$saving" ] || { printf 'BGSAVE\r\n' >&3; read -r _ <&3; }
	read -r -t 0.01 _ <&3
done
