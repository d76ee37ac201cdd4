package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The ports, the mark and the source address are those of Istio's sidecar.
const (
	inboundPort, outboundPort = 15006, 15001
	sidecarMark               = 1337
)

// runSidecar passes each connection that the firewall redirects to it on to where it was going.
func runSidecar() {
	serve := func(port int) {
		for listener := listen(fmt.Sprint(":", port), false); ; {
			conn, err := listener.Accept()
			must(err)
			go func() {
				if err := relay(conn.(*net.TCPConn), port); err != nil {
					log.Print(err)
				}
			}()
		}
	}
	go serve(inboundPort)
	serve(outboundPort)
}

func relay(near *net.TCPConn, port int) error {
	defer near.Close()
	to, err := originalDestination(near)
	if err != nil {
		return err
	}
	// As Linkerd's proxy does, it serves only the addresses that it started with, if it was given any.
	if own := os.Getenv("INBOUND_IPS"); port == inboundPort && own != "" && !slices.Contains(strings.Split(own, ","), to.Addr().String()) {
		return fmt.Errorf("%s is not among %s", to, own)
	}
	fmt.Println(port, "for", to)
	dialer := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { must(unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, sidecarMark)) })
	}}
	if port == inboundPort && to.Addr().Is4() {
		dialer.LocalAddr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 6)}
	}
	far, err := dialer.Dial("tcp", to.String())
	if err != nil {
		return err
	}
	defer far.Close()
	go func() {
		_, _ = io.Copy(far, near)
		_ = far.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(near, far)
	return err
}

func originalDestination(conn *net.TCPConn) (to netip.AddrPort, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return to, err
	}
	must(raw.Control(func(fd uintptr) {
		// These two calls return structures that are large enough for a socket address of each family.
		if conn.LocalAddr().(*net.TCPAddr).IP.To4() != nil {
			var got *unix.IPv6Mreq
			got, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST)
			to = netip.AddrPortFrom(netip.AddrFrom4([4]byte(got.Multiaddr[4:])), binary.BigEndian.Uint16(got.Multiaddr[2:]))
		} else {
			var got *unix.IPv6MTUInfo
			got, err = unix.GetsockoptIPv6MTUInfo(int(fd), unix.SOL_IPV6, unix.SO_ORIGINAL_DST)
			to = netip.AddrPortFrom(netip.AddrFrom16(got.Addr.Addr), binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, got.Addr.Port)))
		}
	}))
	return to, err
}

// caller keeps its connection for good.
var caller = http.Client{Transport: &http.Transport{}}

// addCallRoutes lets one subject ask another which connection it is calling over.
func addCallRoutes(mux *http.ServeMux) {
	mux.HandleFunc("/caller", func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.RemoteAddr) })
	mux.HandleFunc("/call/{address}", func(w http.ResponseWriter, r *http.Request) {
		response, err := caller.Get("http://" + r.PathValue("address") + "/caller")
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer response.Body.Close()
		_, _ = io.Copy(w, response.Body)
	})
}
