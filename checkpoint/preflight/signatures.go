package preflight

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// diagnosisRequest is struct inet_diag_req_v2.
type diagnosisRequest [56]byte

func (r diagnosisRequest) Len() int          { return len(r) }
func (r diagnosisRequest) Serialize() []byte { return r[:] }

// inspectSignatures finds TCP sockets with MD5 keys, as BGP uses. No getsockopt shows that option.
func (c *commons) inspectSignatures(pod checkpoint.Pod) error {
	const portOffset, headerSize, keysAttribute = 4, 72, 18 // INET_DIAG_MD5SIG
	pid, err := pod.Containers[0].Bundle.Pid()
	if err != nil {
		return err
	}
	return proc.InNamespace(fmt.Sprintf("/proc/%d/ns/net", pid), func() error {
		for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
			query := diagnosisRequest{family, unix.IPPROTO_TCP, 1 << (netlink.INET_DIAG_INFO - 1)}
			binary.NativeEndian.PutUint32(query[4:], ^uint32(1<<unix.BPF_TCP_TIME_WAIT))
			dump := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
			dump.AddData(query)
			sockets, err := dump.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
			if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
				return fmt.Errorf("list TCP sockets: %w", err)
			}
			for _, socket := range sockets {
				attributes, _ := nl.ParseRouteAttr(socket[headerSize:])
				if slices.ContainsFunc(attributes, func(a syscall.NetlinkRouteAttr) bool { return a.Attr.Type == keysAttribute }) {
					c.Add(errclass.UnsupportedSocket, "the pod's TCP socket on port %d signs its segments (TCP_MD5SIG)", binary.BigEndian.Uint16(socket[portOffset:]))
				}
			}
		}
		return nil
	})
}
