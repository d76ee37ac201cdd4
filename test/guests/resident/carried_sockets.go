package main

import (
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

var loopback = [4]byte{127, 0, 0, 1}

func inet(family, kind int) int { return get(unix.Socket(family, kind|unix.SOCK_CLOEXEC, 0)) }

func rawOption(fd, level, number int) string {
	var value [64]byte
	size := uint32(len(value))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(number), uintptr(unsafe.Pointer(&value)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return errno.Error()
	}
	return fmt.Sprintf("%x", value[:size])
}

// socketOptions sets options of every level, on each kind of socket.
func socketOptions() func() {
	var checks []func()
	keep := func(what string, fd, level, number int, value string) {
		fresh := rawOption(fd, level, number)
		err := unix.SetsockoptString(fd, level, number, value)
		if err == unix.ENOPROTOOPT {
			return // The kernel is older.
		}
		what = fmt.Sprintf("option %d of level %d of %s", number, level, what)
		equal("the error of setting "+what, err, nil)
		set := rawOption(fd, level, number)
		equal("that there is a change in "+what, set != fresh, true)
		checks = append(checks, func() { equal(what, rawOption(fd, level, number), set) })
	}
	numbers := func(what string, fd, level int, values map[int]int) {
		for number, value := range values {
			keep(what, fd, level, number, string(binary.NativeEndian.AppendUint32(nil, uint32(value))))
		}
	}
	udp, udp6, corked := inet(unix.AF_INET, unix.SOCK_DGRAM), inet(unix.AF_INET6, unix.SOCK_DGRAM), inet(unix.AF_INET, unix.SOCK_DGRAM)
	listener, client, unused := inet(unix.AF_INET, unix.SOCK_STREAM), inet(unix.AF_INET, unix.SOCK_STREAM), inet(unix.AF_INET6, unix.SOCK_STREAM)
	must(unix.Bind(udp, &unix.SockaddrInet4{Addr: loopback}))
	must(unix.Bind(listener, &unix.SockaddrInet4{Addr: loopback}))
	must(unix.Listen(listener, 8))
	must(unix.Connect(client, get(unix.Getsockname(listener))))
	accept(listener)

	numbers("UDP", udp, unix.SOL_IP, map[int]int{
		unix.IP_PKTINFO: 1, unix.IP_RECVERR: 1, unix.IP_MTU_DISCOVER: 3, unix.IP_RECVTOS: 1, unix.IP_RECVTTL: 1, unix.IP_TOS: 32, unix.IP_TTL: 9,
		unix.IP_MULTICAST_TTL: 4, unix.IP_MULTICAST_LOOP: 0, unix.IP_MULTICAST_ALL: 0, unix.IP_RECVORIGDSTADDR: 1, unix.IP_LOCAL_PORT_RANGE: 50000<<16 | 40000,
	})
	keep("UDP", udp, unix.SOL_IP, unix.IP_OPTIONS, "\x01\x01\x01\x00")
	numbers("UDP", udp, unix.SOL_SOCKET, map[int]int{unix.SO_TIMESTAMPNS: 1, unix.SO_BROADCAST: 1, unix.SO_RXQ_OVFL: 1, unix.SO_INCOMING_CPU: 0, unix.SO_PEEK_OFF: 3, unix.SO_LOCK_FILTER: 1})
	numbers("UDP", udp, unix.SOL_UDP, map[int]int{unix.UDP_SEGMENT: 1200, unix.UDP_GRO: 1})
	numbers("corked UDP", corked, unix.SOL_UDP, map[int]int{unix.UDP_CORK: 1})
	numbers("UDP6", udp6, unix.SOL_IPV6, map[int]int{
		unix.IPV6_RECVPKTINFO: 1, unix.IPV6_TCLASS: 32, unix.IPV6_UNICAST_HOPS: 9, unix.IPV6_DONTFRAG: 1, unix.IPV6_RECVTCLASS: 1, unix.IPV6_MULTICAST_IF: 1,
	})
	numbers("UDP6", udp6, unix.SOL_IP, map[int]int{unix.IP_PKTINFO: 1})
	numbers("UDP6", udp6, unix.SOL_SOCKET, map[int]int{unix.SO_TIMESTAMPING: unix.SOF_TIMESTAMPING_RX_SOFTWARE | unix.SOF_TIMESTAMPING_SOFTWARE})
	numbers("a listener", listener, unix.SOL_TCP, map[int]int{unix.TCP_NODELAY: 1, unix.TCP_DEFER_ACCEPT: 3, unix.TCP_FASTOPEN: 16, unix.TCP_MAXSEG: 1000, unix.TCP_SAVE_SYN: 1})
	keep("a listener", listener, unix.SOL_TCP, unix.TCP_FASTOPEN_KEY, "0123456789abcdef")
	numbers("a connection", client, unix.SOL_TCP, map[int]int{
		unix.TCP_USER_TIMEOUT: 20000, unix.TCP_NOTSENT_LOWAT: 16384, unix.TCP_KEEPIDLE: 33, unix.TCP_LINGER2: 7, unix.TCP_INQ: 1, unix.TCP_WINDOW_CLAMP: 30000,
	})
	keep("a connection", client, unix.SOL_TCP, unix.TCP_CONGESTION, "reno")
	numbers("a connection", client, unix.SOL_SOCKET, map[int]int{unix.SO_KEEPALIVE: 1, unix.SO_ZEROCOPY: 1, unix.SO_MAX_PACING_RATE: 1 << 20})
	numbers("unused TCP", unused, unix.SOL_TCP, map[int]int{unix.TCP_SYNCNT: 2, unix.TCP_FASTOPEN_CONNECT: 1})
	numbers("a Unix socket", socket(unix.SOCK_STREAM), unix.SOL_SOCKET, map[int]int{unix.SO_PEEK_OFF: 0, unix.SO_PASSPIDFD: 1})
	numbers("netlink", inet(unix.AF_NETLINK, unix.SOCK_RAW), unix.SOL_NETLINK, map[int]int{unix.NETLINK_EXT_ACK: 1, unix.NETLINK_NO_ENOBUFS: 1})
	return all(checks...)
}

// multicast has joined a group, a group of one source, and a group but for one source, all on loopback.
func multicast() func() {
	heard, unheard := [4]byte{127, 0, 0, 2}, [4]byte{127, 0, 0, 3}
	whole, included, excluded := [4]byte{239, 7, 7, 1}, [4]byte{232, 7, 7, 2}, [4]byte{239, 7, 7, 3}
	const port = 5007
	member := inet(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK)
	must(unix.Bind(member, &unix.SockaddrInet4{Port: port}))
	change := func(option int, addresses ...[4]byte) {
		must(unix.SetsockoptString(member, unix.SOL_IP, option, string(get(binary.Append(nil, binary.NativeEndian, addresses)))))
	}
	change(unix.IP_ADD_MEMBERSHIP, whole, loopback)
	change(unix.IP_ADD_SOURCE_MEMBERSHIP, included, loopback, heard)
	change(unix.IP_ADD_MEMBERSHIP, excluded, loopback)
	change(unix.IP_BLOCK_SOURCE, excluded, loopback, unheard)
	senders := map[[4]byte]int{}
	for _, from := range [][4]byte{heard, unheard} {
		senders[from] = inet(unix.AF_INET, unix.SOCK_DGRAM)
		must(unix.Bind(senders[from], &unix.SockaddrInet4{Addr: from}))
		must(unix.SetsockoptInet4Addr(senders[from], unix.SOL_IP, unix.IP_MULTICAST_IF, loopback))
		must(unix.SetsockoptInt(senders[from], unix.SOL_IP, unix.IP_MULTICAST_TTL, 0))
	}
	member6 := inet(unix.AF_INET6, unix.SOCK_DGRAM)
	join6 := func() error {
		request := &unix.IPv6Mreq{Multiaddr: [16]byte{0xff, 0x05, 15: 7}, Interface: uint32(get(net.InterfaceByName("eth0")).Index)}
		return unix.SetsockoptIPv6Mreq(member6, unix.SOL_IPV6, unix.IPV6_JOIN_GROUP, request)
	}
	must(join6())

	return func() {
		for _, group := range [][4]byte{included, excluded, whole} {
			if group != whole {
				must(unix.Sendto(senders[unheard], []byte("unwanted"), 0, &unix.SockaddrInet4{Addr: group, Port: port}))
			}
			must(unix.Sendto(senders[heard], []byte("wanted"), 0, &unix.SockaddrInet4{Addr: group, Port: port}))
			await(fmt.Sprint("a datagram to ", group), func() bool { return pollNow(member) != 0 })
			buffer := make([]byte, 16)
			equal("the datagram", string(buffer[:get(unix.Read(member, buffer))]), "wanted")
		}
		equal[error]("the error of joining an IPv6 group again", join6(), unix.EADDRINUSE)
	}
}

func pollNow(fd int) int16 {
	poll := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	await("a poll without a signal", func() bool { _, err := unix.Poll(poll, 0); return err == nil })
	return poll[0].Revents
}

// socketNames has a listener that was renamed, as the JVM's is, and one that was linked into place, as ssh's is.
func socketNames() func() {
	must(os.MkdirAll("/run/names", 0o755))
	renamed, linked := serve(unix.SOCK_STREAM, "/run/names/renamed.new"), serve(unix.SOCK_STREAM, "/shared/linked.new")
	must(os.Chmod("/run/names/renamed.new", 0o640))
	must(os.Rename("/run/names/renamed.new", "/run/renamed"))
	must(os.Link("/shared/linked.new", "/shared/linked"))
	must(os.Remove("/shared/linked.new"))
	reach := func(listener int, first, name string) func() {
		mode := get(os.Stat(name)).Mode()
		return func() {
			client := socket(unix.SOCK_STREAM)
			equal("the error of connecting to "+name, unix.Connect(client, &unix.SockaddrUnix{Name: name}), nil)
			must(unix.Close(accept(listener)))
			must(unix.Close(client))
			equal("the listener's own name", get(unix.Getsockname(listener)).(*unix.SockaddrUnix).Name, first)
			equal("the mode of "+name, get(os.Stat(name)).Mode(), mode)
			equal[error]("the error of looking for "+first, unix.Access(first, 0), unix.ENOENT)
		}
	}
	return all(reach(renamed, "/run/names/renamed.new", "/run/renamed"), reach(linked, "/shared/linked.new", "/shared/linked"))
}

// senders keeps datagrams unread from sockets with a path, an abstract name, a name that is gone, and none.
func senders() func() {
	const server = "/shared/datagrams"
	fd := serve(unix.SOCK_DGRAM, server)
	named, abstract, nameless := serve(unix.SOCK_DGRAM, "/shared/sender"), serve(unix.SOCK_DGRAM, "@sender"), socket(unix.SOCK_DGRAM)
	queue := []struct{ from, text string }{{"/shared/sender", "one"}, {"@sender", ""}, {"@sender", "with a descriptor"}, {"@gone", "four"}, {"", "five"}}
	send := func() {
		gone := serve(unix.SOCK_DGRAM, "@gone")
		for i, from := range []int{named, abstract, abstract, gone, nameless} {
			var rights []byte
			if i == 2 {
				rights = unix.UnixRights(0)
			}
			must(unix.Sendmsg(from, []byte(queue[i].text), rights, &unix.SockaddrUnix{Name: server}, 0))
		}
		must(unix.Close(gone))
	}
	send()
	return func() {
		for i, want := range queue {
			buffer, control := make([]byte, 32), make([]byte, unix.CmsgSpace(4))
			n, used, _, from, err := unix.Recvmsg(fd, buffer, control, unix.MSG_CMSG_CLOEXEC)
			must(err)
			var name string
			if from != nil {
				name = from.(*unix.SockaddrUnix).Name
			}
			equal("a datagram", struct{ from, text string }{name, string(buffer[:n])}, want)
			if equal("that it has a descriptor", used > 0, i == 2); used > 0 {
				must(unix.Close(get(unix.ParseUnixRights(&get(unix.ParseSocketControlMessage(control))[0]))[0]))
			}
		}
		send()
	}
}

// childListener has a Unix socket on which a child has called listen, as its clients are told.
func childListener() func() {
	fd := socket(unix.SOCK_STREAM)
	must(unix.Bind(fd, &unix.SockaddrUnix{Name: "@child"}))
	child := forkListener(uintptr(fd))
	await("the child to listen", func() bool { return get(unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)) != 0 })
	return func() {
		client := dial(unix.SOCK_STREAM, "@child")
		equal("the server's pid", int(get(unix.GetsockoptUcred(client, unix.SOL_SOCKET, unix.SO_PEERCRED)).Pid), child)
		must(unix.Close(accept(fd)))
		must(unix.Close(client))
	}
}

//go:nosplit
func forkListener(fd uintptr) int {
	pid := fork()
	if pid == 0 {
		raw(unix.SYS_LISTEN, fd, 8, 0)
	}
	for pid == 0 {
		raw(unix.SYS_PPOLL, 0, 0, 0)
	}
	return pid
}
