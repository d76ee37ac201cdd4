package main

import (
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

func socket(kind int) int {
	return get(unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))
}

func serve(kind int, name string) int {
	fd := socket(kind)
	must(unix.Bind(fd, &unix.SockaddrUnix{Name: name}))
	if kind != unix.SOCK_DGRAM {
		must(unix.Listen(fd, 8))
	}
	return fd
}

func dial(kind int, name string) int {
	fd := socket(kind)
	await(name, func() bool { return unix.Connect(fd, &unix.SockaddrUnix{Name: name}) == nil })
	return fd
}

func accept(listener int) (fd int) {
	await("a client", func() bool {
		var err error
		fd, _, err = unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		return err == nil
	})
	return fd
}

func receiveDescriptor(socket int) int {
	control := make([]byte, unix.CmsgSpace(4))
	await("a descriptor", func() bool {
		_, _, _, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
		return err == nil
	})
	return get(unix.ParseUnixRights(&get(unix.ParseSocketControlMessage(control))[0]))[0]
}

func stillNonBlocking(fd int) func() {
	return func() {
		equal("O_NONBLOCK", get(unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0))&unix.O_NONBLOCK, unix.O_NONBLOCK)
	}
}

// unixOwner serves the guest over every kind of Unix socket. Its check comes before the guest's.
func unixOwner() func() {
	streams, packets := serve(unix.SOCK_STREAM, "/shared/stream"), serve(unix.SOCK_SEQPACKET, "@packets")
	datagrams := serve(unix.SOCK_DGRAM, "/shared/owner")
	stream, halfClosed, packet := accept(streams), accept(streams), accept(packets)
	must(unix.Shutdown(halfClosed, unix.SHUT_WR))
	return all(
		exchange("stream", stream, stream), exchange("packet", packet, packet), exchange("datagram", datagrams, dial(unix.SOCK_DGRAM, "@guest")),
		stillNonBlocking(stream),
		func() {
			// This client has waited since before the move.
			waiting := accept(streams)
			get(unix.Write(waiting, []byte("welcome")))
			must(unix.Close(waiting))
		})
}

func unixGuest() func() {
	datagrams := serve(unix.SOCK_DGRAM, "@guest")
	stream, halfClosed, packet := dial(unix.SOCK_STREAM, "/shared/stream"), dial(unix.SOCK_STREAM, "/shared/stream"), dial(unix.SOCK_SEQPACKET, "@packets")
	waiting := dial(unix.SOCK_STREAM, "/shared/stream")
	return all(
		exchange("stream", stream, stream), exchange("packet", packet, packet), exchange("datagram", datagrams, dial(unix.SOCK_DGRAM, "/shared/owner")),
		stillNonBlocking(stream),
		func() {
			buffer := make([]byte, 16)
			equal("what a half-closed connection gives", get(unix.Read(halfClosed, buffer)), 0)
			get(unix.Write(halfClosed, buffer))
			equal("the greeting", string(buffer[:get(unix.Read(waiting, buffer))]), "welcome")
			must(unix.Close(waiting))
			waiting = dial(unix.SOCK_STREAM, "/shared/stream")
		})
}

const busySocket = "/shared/busy"

// busyServer echoes one client at a time, so that the others wait with their requests sent.
func busyServer() func() {
	listener := get(net.Listen("unix", busySocket))
	go func() {
		for {
			conn := get(listener.Accept())
			time.Sleep(10 * time.Millisecond)
			_, _ = conn.Write(get(io.ReadAll(conn))) // The first client only knocks.
			must(conn.Close())
		}
	}()
	return func() {}
}

// busyClients end the program if a request fails.
func busyClients() func() {
	must(unix.Close(dial(unix.SOCK_STREAM, busySocket)))
	var answered atomic.Int64
	for range 4 {
		go func() {
			for {
				request := fmt.Sprint(answered.Load())
				conn := get(net.DialUnix("unix", nil, &net.UnixAddr{Name: busySocket}))
				get(io.WriteString(conn, request))
				must(conn.CloseWrite())
				equal("the answer", string(get(io.ReadAll(conn))), request)
				must(conn.Close())
				answered.Add(1)
			}
		}()
	}
	return func() {
		goal := answered.Load() + 8
		await("answers", func() bool { return answered.Load() >= goal })
	}
}
