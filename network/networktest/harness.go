// Package networktest builds nodes and pods out of namespaces, for the tests of the network packages.
// They need root, and the programs ip, nft and iptables-legacy.
package networktest

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// Patience only ends a test that has failed.
const (
	roleVariable = "DROVER_NETWORK_TEST_ROLE"
	Patience     = 10 * time.Second
	// Silence is how long a test listens for a packet that must not come.
	Silence = 100 * time.Millisecond
)

// Main runs the tests in new network and mount namespaces, which stand for the node.
func Main(m *testing.M) {
	var err error
	switch os.Getenv(roleVariable) {
	case "node":
		if err = errors.Join(Run(nodeScript), os.Setenv(roleVariable, "fuzz worker")); err == nil {
			os.Exit(m.Run())
		}
	case "fuzz worker":
		os.Exit(m.Run())
	default:
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env = append(os.Environ(), roleVariable+"=node")
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
		err = cmd.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Like kube-proxy, the node translates Service addresses and drops what conntrack finds invalid.
const nodeScript = `
mount -t tmpfs run /run
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
ip link set lo up
ip link add cni0 address 02:00:00:00:00:01 up type bridge
ip addr add 10.1.0.1/16 dev cni0
ip addr add fd00:1::1/64 dev cni0
nft 'table inet proxy {
	map ipv4 { type ipv4_addr : ipv4_addr; }
	map ipv6 { type ipv6_addr : ipv6_addr; }
	chain services { type nat hook prerouting priority -100; dnat ip to ip daddr map @ipv4; dnat ip6 to ip6 daddr map @ipv6; }
	chain local { type nat hook output priority -100; dnat ip to ip daddr map @ipv4; dnat ip6 to ip6 daddr map @ipv6; }
	chain invalid { type filter hook forward priority 0; ct state invalid drop; }
}'`

// Run runs a shell script on the node.
func Run(script string) error {
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", script, err, out)
	}
	return nil
}

// RunIn runs one in a pod, and returns its output.
func RunIn(t *testing.T, pod network.Pod, script string) string {
	t.Helper()
	out, err := exec.Command("ip", "netns", "exec", pod.UID, "sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s: %s", script, out)
	return string(out)
}

var podCount = 1

// CNI is a script that connects a pod.
type CNI string

// The two kinds of CNI.
const (
	BridgeCNI CNI = `
ip link set $POD master cni0
ip -n $POD addr add $V4/16 dev eth0
ip -n $POD addr add $V6/64 dev eth0
ip -n $POD route add default via 10.1.0.1
ip -n $POD route add default via fd00:1::1`

	// RoutedCNI gives each pod a gateway of its own, as if each were on another node.
	RoutedCNI CNI = `
ip addr add 169.254.$HOST/32 dev $POD
ip addr add fe80::$N/64 dev $POD
ip route replace $V4 dev $POD
ip route replace $V6 dev $POD
ip -n $POD addr add $V4/32 dev eth0
ip -n $POD addr add $V6/128 dev eth0
ip -n $POD route add 169.254.$HOST dev eth0
ip -n $POD route add default via 169.254.$HOST
ip -n $POD route add default via fe80::$N dev eth0`
)

// NewPod returns one that lasts as long as the test.
func NewPod(t *testing.T, plugin CNI) network.Pod {
	t.Helper()
	podCount++
	subnet := map[CNI]int{BridgeCNI: 1, RoutedCNI: 2}[plugin]
	name, host := fmt.Sprint("pod", podCount), fmt.Sprintf("%d.%d", podCount/256, podCount%256)
	pod := network.Pod{UID: name, NetNS: filepath.Join("/run/netns", name), Addrs: []netip.Addr{
		netip.MustParseAddr(fmt.Sprintf("10.%d.%s", subnet, host)),
		netip.MustParseAddr(fmt.Sprintf("fd00:%d::%d", subnet, podCount)),
	}}
	require.NoError(t, Run(fmt.Sprintf(`POD=%s N=%d HOST=%s V4=%s V6=%s
ip netns add $POD
ip netns exec $POD sh -ec 'cd /proc/sys/net; echo 0 >ipv6/conf/default/accept_dad; echo 1 >ipv4/conf/all/rp_filter; echo 0 >ipv4/ip_forward'
ip link add $POD up type veth peer eth0 netns $POD
ip -n $POD link set lo up
ip -n $POD link set eth0 up%s`, name, podCount, host, pod.Addrs[0], pod.Addrs[1], plugin)))
	t.Cleanup(func() { require.NoError(t, Run("ip netns del "+name)) })
	require.Eventually(t, func() bool {
		link, err := netlink.LinkByName(name)
		return err == nil && link.Attrs().OperState == netlink.OperUp
	}, Patience, time.Millisecond)
	return pod
}

// NewService returns an address that the node translates to backend.
func NewService(t *testing.T, backend netip.Addr) netip.Addr {
	t.Helper()
	service := netip.MustParseAddr(strings.NewReplacer("10.1.", "10.91.", "10.2.", "10.92.", "fd00:", "fd99:").Replace(backend.String()))
	require.NoError(t, Run(fmt.Sprintf("nft add element inet proxy %s '{ %s : %s }'", kernel.FamilyOf(backend).Name, service, backend)))
	return service
}

// EachFamily passes an index into Pod.Addrs.
func EachFamily(t *testing.T, test func(t *testing.T, i int)) {
	for i, f := range kernel.Families {
		t.Run(f.Name, func(t *testing.T) { test(t, i) })
	}
}

// At writes an address to dial.
func At(addr netip.Addr, port uint16) string { return netip.AddrPortFrom(addr, port).String() }

// Open makes something in a pod, and closes it after the test.
func Open[T io.Closer](t *testing.T, pod network.Pod, f func() (T, error)) T {
	t.Helper()
	var opened T
	require.NoError(t, pod.Enter(func() (err error) { opened, err = f(); return err }))
	t.Cleanup(func() { _ = opened.Close() })
	return opened
}

// Listen listens on TCP.
func Listen(t *testing.T, pod network.Pod, address string) *net.TCPListener {
	t.Helper()
	return Open(t, pod, func() (net.Listener, error) { return net.Listen("tcp", address) }).(*net.TCPListener)
}

// ListenUDP listens on UDP.
func ListenUDP(t *testing.T, pod network.Pod, address string) net.PacketConn {
	t.Helper()
	return Open(t, pod, func() (net.PacketConn, error) { return net.ListenPacket("udp", address) })
}

// Dial must succeed.
func Dial(t *testing.T, pod network.Pod, network, address string) net.Conn {
	t.Helper()
	dialer := net.Dialer{Timeout: Patience, KeepAlive: -1}
	return Open(t, pod, func() (net.Conn, error) { return dialer.Dial(network, address) })
}

// TryDial opens a TCP connection and closes it.
func TryDial(pod network.Pod, address string, timeout time.Duration) error {
	return pod.Enter(func() error {
		conn, err := net.DialTimeout("tcp", address, timeout)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// AcceptOne must succeed.
func AcceptOne(t *testing.T, listener *net.TCPListener) net.Conn {
	t.Helper()
	require.NoError(t, listener.SetDeadline(time.Now().Add(Patience)))
	conn, err := listener.AcceptTCP()
	require.NoError(t, err)
	require.NoError(t, conn.SetKeepAlive(false))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Send must succeed.
func Send(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	require.NoError(t, err)
}

// Receive reads that many bytes.
func Receive(conn net.Conn, size int, timeout time.Duration) (string, error) {
	buffer := make([]byte, size)
	err := conn.SetReadDeadline(time.Now().Add(timeout))
	n, readErr := io.ReadFull(conn, buffer)
	return string(buffer[:n]), errors.Join(err, readErr)
}

// Expect requires that the text comes next.
func Expect(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	got, err := Receive(conn, len(want), Patience)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

// ExpectError requires that the next read fails so.
func ExpectError(t *testing.T, conn net.Conn, want error, timeout time.Duration) {
	t.Helper()
	_, err := Receive(conn, 1, timeout)
	require.ErrorIs(t, err, want)
}

// ExpectDatagram returns its sender.
func ExpectDatagram(t *testing.T, conn net.PacketConn, want string) net.Addr {
	t.Helper()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(Patience)))
	buffer := make([]byte, 64<<10)
	n, from, err := conn.ReadFrom(buffer)
	require.NoError(t, err)
	require.Equal(t, want, string(buffer[:n]))
	return from
}

// Converse requires that both ends hear each other.
func Converse(t *testing.T, a, b net.Conn) {
	t.Helper()
	Send(t, a, "ping")
	Expect(t, b, "ping")
	Send(t, b, "pong")
	Expect(t, a, "pong")
}

// ConverseUDP checks that server answers the connected client.
func ConverseUDP(t *testing.T, client net.Conn, server net.PacketConn) {
	t.Helper()
	Send(t, client, "ping")
	_, err := server.WriteTo([]byte("pong"), ExpectDatagram(t, server, "ping"))
	require.NoError(t, err)
	Expect(t, client, "pong")
}

// Timed requires that f succeeds, and logs how long it took.
func Timed(t *testing.T, name string, f func() error) {
	t.Helper()
	start := time.Now()
	require.NoError(t, f())
	t.Log(name, "took", time.Since(start))
}
