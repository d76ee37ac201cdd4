package flows

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apimachinery/pkg/util/wait"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// kube-proxy deletes each UDP entry of a node that leads from a Service to what is no endpoint of it. A moving pod
// is none for a while, and an end inside a pod is out of kube-proxy's sight. This file makes up for both.

const (
	// endpointLag is how long a resumed pod is given to become an endpoint.
	endpointLag    = 30 * time.Second
	insistInterval = 20 * time.Millisecond
	// dialledMemory outlasts the tries of a sequential move.
	dialledMemory = time.Hour
	// canaryLifetime is many sweeps.
	canaryLifetime = time.Minute
)

// dialled remembers what the other end of a translated UDP flow sends, by the tuple that arrives from the pod.
var dialled = cache.NewExpiring()

// insisted holds the node's new UDP ends, by the tuple that faces the peer.
var insisted = struct {
	sync.Mutex
	ends map[network.Tuple]insistence
}{ends: map[network.Tuple]insistence{}}

type insistence struct {
	entry kernel.Entry
	until time.Time
}

// putOnNode makes entries, and has Insist look after the ends of UDP flows among them.
func putOnNode(entries []kernel.Entry, datagramEnds map[network.Tuple]kernel.Entry) error {
	insisted.Lock()
	defer insisted.Unlock()
	for peer, entry := range datagramEnds {
		insisted.ends[peer] = insistence{entry, time.Now().Add(endpointLag)}
	}
	if len(datagramEnds) > 0 {
		select {
		case newEnds <- struct{}{}:
		default:
		}
	}
	return kernel.PutEntries(entries)
}

var newEnds = make(chan struct{}, 1)

// Insist puts back the node's UDP ends that are deleted before their pod is an endpoint again, until ctx ends.
func Insist(ctx context.Context, report func(error)) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-newEnds:
		}
		if err := wait.PollUntilContextCancel(ctx, insistInterval, false, insistOnce); err != nil && ctx.Err() == nil {
			report(err)
		}
	}
}

func insistOnce(context.Context) (done bool, err error) {
	insisted.Lock()
	defer insisted.Unlock()
	maps.DeleteFunc(insisted.ends, func(_ network.Tuple, i insistence) bool { return time.Now().After(i.until) })
	peers := slices.Collect(maps.Keys(insisted.ends))
	found, err := kernel.GetEntries(peers)
	var lost []kernel.Entry
	for i, now := range found {
		if wanted := insisted.ends[peers[i]].entry; now.Opposite(peers[i]) != wanted.Opposite(peers[i]) {
			lost = append(lost, wanted)
		}
	}
	return len(peers) == 0, errors.Join(err, kernel.PutEntries(lost))
}

// canaries holds when each was first wanted, and when it was last put. A canary is an entry of the node's that
// leads where a pod's end does. Once it is deleted so is that end, and the flow finds a live endpoint.
var canaries = cache.NewExpiring()

type canaryTimes struct{ wanted, put time.Time }

// canaryOf takes the tuple that a socket of the pod sends, and the one that answers from the wire.
func canaryOf(pod network.Pod, sends, answer network.Tuple) kernel.Entry {
	// Each has a sender of its own, or two would share a tuple. It is in 240.0.0.0/4 or 100::/64, which no host has.
	sum := sha256.Sum256(fmt.Append(nil, pod.UID, sends.Dst, answer.Src))
	addr := netip.AddrFrom4([4]byte{240 | sum[0]&7, sum[1], sum[2], sum[3]})
	if sends.Dst.Addr().Is6() {
		addr = netip.AddrFrom16([16]byte(slices.Concat([]byte{1, 0, 0, 0, 0, 0, 0, 0}, sum[:8])))
	}
	own := netip.AddrPortFrom(addr, 1)
	return kernel.Joining(network.Tuple{Protocol: network.UDP, Src: own, Dst: sends.Dst}, network.Tuple{Protocol: network.UDP, Src: answer.Src, Dst: own}, canaryLifetime)
}

// outlived takes the tuples of a pod's ends by their canaries, and returns those whose canary was deleted.
func outlived(ends map[kernel.Entry][]network.Tuple) (dead []network.Tuple, err error) {
	wanted := slices.Collect(maps.Keys(ends))
	found, err := kernel.GetEntries(kernel.Collect(wanted, func(e kernel.Entry) network.Tuple { return e.Original }))
	if err != nil {
		return nil, err
	}
	var due []kernel.Entry
	for i, canary := range wanted {
		times := canaryTimes{wanted: time.Now()}
		if known, ok := canaries.Get(canary); ok {
			times = known.(canaryTimes)
		}
		if found[i] == nil && time.Since(times.put) < canaryLifetime/2 {
			dead = append(dead, ends[canary]...)
			canaries.Delete(canary)
			continue
		}
		if time.Since(times.wanted) >= endpointLag {
			due, times.put = append(due, canary), time.Now()
		}
		canaries.Set(canary, times, canaryLifetime)
	}
	return dead, kernel.PutEntries(due)
}
