package main

import (
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"
)

// emptyDatagrams has them unread first, between others and last, on each kind of Unix socket that keeps bounds.
func emptyDatagrams() func() {
	queue := []string{"", "behind one", "", "", strings.Repeat("long", 20_000), ""}
	var pairs [][2]int
	for _, kind := range []int{unix.SOCK_DGRAM, unix.SOCK_SEQPACKET} {
		pairs = append(pairs, get(unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK, 0)))
	}
	return eachTime(func() {
		for _, pair := range pairs {
			for _, text := range queue {
				get(unix.Write(pair[0], []byte(text)))
			}
		}
	}, func() {
		buffer := make([]byte, 1<<17)
		for _, pair := range pairs {
			for i, text := range queue {
				equal(fmt.Sprint("that datagram ", i, " is right"), string(buffer[:get(unix.Read(pair[1], buffer))]) == text, true)
			}
		}
	})
}

// eachTime sends now, and again after each check.
func eachTime(send, check func()) func() {
	send()
	return func() { check(); send() }
}

// unreadUDP has datagrams of several senders unread on sockets of both families, one of them full.
func unreadUDP() func() {
	const timeToLive = 7
	bound := func(address string) (int, unix.Sockaddr) {
		at := netip.MustParseAddrPort(address)
		family, name := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())})
		if at.Addr().Is4() {
			family, name = unix.AF_INET, &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
		}
		fd := inet(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK)
		must(unix.Bind(fd, name))
		return fd, name
	}
	describe := func(fd int) (all []string) {
		for buffer, control := make([]byte, 1<<16), make([]byte, 64); ; {
			size, used, _, from, err := unix.Recvmsg(fd, buffer, control, 0)
			if err == unix.EAGAIN {
				return all
			}
			must(err)
			all = append(all, fmt.Sprintf("%v %x %d %.20q", from, control[:used], size, buffer[:size]))
		}
	}
	wildcard, _ := bound("0.0.0.0:5301")
	dual, _ := bound("[::]:5302")
	full, fullName := bound("127.0.0.9:5303")
	four, _ := bound("127.0.0.7:5304")
	six, _ := bound("[::1]:5305")
	must(unix.SetsockoptInt(wildcard, unix.SOL_IP, unix.IP_RECVTTL, 1))
	must(unix.SetsockoptInt(four, unix.SOL_IP, unix.IP_TTL, timeToLive))
	send := func() {
		for _, text := range []string{"one", "", strings.Repeat("x", 60_000)} {
			must(unix.Sendto(four, []byte(text), 0, &unix.SockaddrInet4{Addr: loopback, Port: 5301}))
			must(unix.Sendto(four, []byte(text), 0, &unix.SockaddrInet4{Addr: loopback, Port: 5302}))
			must(unix.Sendto(six, []byte(text), 0, &unix.SockaddrInet6{Addr: netip.IPv6Loopback().As16(), Port: 5302}))
		}
		for i := range 2000 {
			must(unix.Sendto(four, fmt.Append(nil, i), 0, fullName))
		}
	}
	receive := func() string { return fmt.Sprint(describe(wildcard), describe(dual), describe(full)) }
	send()
	want := receive()
	return eachTime(send, func() { equal("what was unread", receive(), want) })
}
