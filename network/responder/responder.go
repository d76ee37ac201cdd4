// Package responder answers the kubelet's probes in the place of a pod that cannot.
package responder

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

const (
	// kubeletPoll is how soon a restarted kubelet is recognised while pods are diverted.
	kubeletPoll = 250 * time.Millisecond
	// maxCgroupDepth bounds how deep the kubelet's cgroup may lie.
	maxCgroupDepth = 16
	maxUIDLength   = 127
)

var (
	probeTable = kernel.InetTable("drover-probes-v1")
	// podsChain is the record of diverted pods: a rule for each address, with the UID as its comment.
	podsChain = &nftables.Chain{Table: probeTable, Name: "pods"}
)

// Responder answers the kubelet's probes and HTTP hooks in place of pods that are parked or
// frozen. A node has one. Its methods are safe for concurrent use.
//
// It takes the TCP connections that are opened from the kubelet's cgroup2 cgroup, or one beneath
// it, so the kubelet needs a cgroup to itself, as a systemd service has.
type Responder struct {
	kubeletPID func() (int, error)
	server     *probeServer

	mu       sync.Mutex
	conn     *nftables.Conn
	kubelet  uint64 // the cgroup ID in the rules
	diverted bool
}

// diversions maps pod UIDs to their addresses.
type diversions map[string][]netip.Addr

// New starts a responder that lasts as long as the process. It takes over the pods that an earlier one
// left diverted, whose probes have been refused since.
// kubeletPID is called for each Divert, and four times a second while any pod is diverted,
// because a restarted kubelet has a new cgroup. The kubelet need not be running yet.
func New(kubeletPID func() (int, error)) (*Responder, error) {
	server, err := startProbeServer()
	if err != nil {
		return nil, fmt.Errorf("start the probe responder: %w", err)
	}
	conn, err := kernel.OpenNftables()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start the probe responder: %w", err), server.close())
	}
	r := &Responder{kubeletPID: kubeletPID, server: server, conn: conn}
	kubelet, _ := r.findKubelet() // followKubelet tries again
	if err := r.update(func(diversions) { r.kubelet = kubelet }); err != nil {
		return nil, errors.Join(fmt.Errorf("start the probe responder: %w", err), server.close(), conn.CloseLasting())
	}
	go r.followKubelet()
	return r, nil
}

// Divert sends the kubelet's new connections for the pod to the responder. Those already open
// still go to the pod, so diverting ahead of the pause lets them finish.
func (r *Responder) Divert(pod network.Pod) error {
	if pod.UID == "" || len(pod.UID) > maxUIDLength {
		return fmt.Errorf("divert probes: the pod's UID must have 1 to %d bytes", maxUIDLength)
	}
	kubelet, err := r.findKubelet()
	err = errors.Join(err, pod.CheckAddrs())
	for _, addr := range pod.Addrs {
		if _, ok := r.server.ports[kernel.FamilyOf(addr).Proto]; !ok && err == nil {
			err = fmt.Errorf("the node has no %s loopback address", kernel.FamilyOf(addr).Name)
		}
	}
	if err == nil {
		err = r.update(func(pods diversions) { r.kubelet, pods[pod.UID] = kubelet, pod.Addrs })
	}
	if err != nil {
		return fmt.Errorf("divert probes: %w", err)
	}
	return nil
}

// Undivert lets the kubelet reach the pod again. Only the pod's UID is used. Call it before the
// CNI gives the address to another pod.
func (r *Responder) Undivert(pod network.Pod) error {
	return r.update(func(pods diversions) { delete(pods, pod.UID) })
}

// Reconcile undiverts every pod whose UID is not in keep.
func (r *Responder) Reconcile(keep []string) error {
	return r.update(func(pods diversions) {
		maps.DeleteFunc(pods, func(uid string, _ []netip.Addr) bool { return !slices.Contains(keep, uid) })
	})
}

func (r *Responder) findKubelet() (uint64, error) {
	pid, err := r.kubeletPID()
	if err != nil {
		return 0, fmt.Errorf("find the kubelet: %w", err)
	}
	return kubeletCgroup(pid)
}

func (r *Responder) followKubelet() {
	for range time.Tick(kubeletPoll) {
		r.mu.Lock()
		diverted, known := r.diverted, r.kubelet
		r.mu.Unlock()
		if !diverted {
			continue
		}
		// A kubelet that cannot be found sends no probes.
		if kubelet, err := r.findKubelet(); err == nil && kubelet != known {
			if err := r.update(func(diversions) { r.kubelet = kubelet }); err != nil {
				slog.Warn("Cannot divert the probes of the restarted kubelet", "err", err)
			}
		}
	}
}

// update reads the diverted pods from the kernel, lets change edit them and r.kubelet, and
// replaces all rules in one transaction.
func (r *Responder) update(change func(diversions)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	pods, err := r.read()
	if err != nil {
		return fmt.Errorf("read the probe rules: %w", err)
	}
	previous := r.kubelet
	change(pods)
	if err := r.write(pods); err != nil {
		r.kubelet = previous
		return fmt.Errorf("write the probe rules (the kernel needs CONFIG_NFT_SOCKET and CONFIG_NFT_REDIR): %w", err)
	}
	r.diverted = len(pods) > 0
	return nil
}

func (r *Responder) read() (diversions, error) {
	r.conn.AddTable(probeTable)
	r.conn.AddChain(podsChain)
	if err := r.conn.Flush(); err != nil {
		return nil, err
	}
	rules, err := r.conn.GetRules(probeTable, podsChain)
	if err != nil {
		return nil, err
	}
	pods := diversions{}
	for _, rule := range rules {
		uid, _ := userdata.GetString(rule.UserData, userdata.TypeComment)
		for _, e := range rule.Exprs {
			if match, ok := e.(*expr.Cmp); ok && kernel.ToAddr(match.Data).IsValid() {
				pods[uid] = append(pods[uid], kernel.ToAddr(match.Data))
			}
		}
	}
	return pods, nil
}

func (r *Responder) write(pods diversions) error {
	r.conn.FlushTable(probeTable)
	// Ahead of kube-proxy's and the CNI's NAT, which are at -100. The chain stays when no pod is
	// diverted, so that connections which it translated can finish.
	output := kernel.AddChain(r.conn, probeTable, "output", nftables.ChainTypeNAT, nftables.ChainHookOutput, -110)
	answer := kernel.Chain{Conn: r.conn, Chain: r.conn.AddChain(&nftables.Chain{Table: probeTable, Name: "answer"})}
	if len(pods) == 0 {
		return r.conn.Flush()
	}
	output.Rule(kernel.OpensTCP, kernel.Clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: podsChain.Name}})
	for uid, addrs := range pods {
		for _, addr := range addrs {
			r.conn.AddRule(&nftables.Rule{
				Table: probeTable, Chain: podsChain,
				Exprs:    append(kernel.DestinationIs(addr), &expr.Verdict{Kind: expr.VerdictJump, Chain: answer.Name}),
				UserData: userdata.AppendString(nil, userdata.TypeComment, uid),
			})
		}
	}
	// Kernels differ on whether levels count from the root of the cgroup namespace. IDs are
	// unique, so trying every level is exact.
	for level := range uint32(maxCgroupDepth) {
		fromKubelet := kernel.Clause{
			&expr.Socket{Key: expr.SocketKeyCgroupv2, Level: level + 1, Register: 1},
			kernel.Equals(binary.NativeEndian.AppendUint64(nil, r.kubelet)),
		}
		for proto, port := range r.server.ports {
			answer.Rule(kernel.MetaIs(expr.MetaKeyNFPROTO, []byte{proto}), kernel.IsTCP, fromKubelet, kernel.Clause{
				&expr.Immediate{Register: 1, Data: kernel.Big16(port)},
				&expr.Redir{RegisterProtoMin: 1},
			})
		}
	}
	return r.conn.Flush()
}
