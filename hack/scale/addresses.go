package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

const (
	agentLimitMiB = 200
	mostKept      = 1 << 16
)

// benchmarkAddress is from the range that RFC 2544 sets aside. half is 0 or 1.
func benchmarkAddress(half byte, i int) netip.Addr {
	return netip.AddrFrom4([4]byte{198, 18 + half, byte(i >> 8), byte(i)})
}

// keepAddresses returns once every real node translates that many addresses of simulated pods.
func (b bench) keepAddresses(ctx context.Context, count, nodes int) error {
	log.Printf("adding %d kept addresses", count)
	err := each(ctx, count, func(ctx context.Context, i int) error {
		address, pod := benchmarkAddress(0, i), metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: fmt.Sprint("simulated-", i), UID: uuid.NewUUID()}
		return b.api.Create(ctx, &v1alpha1.KeptAddress{
			ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: v1alpha1.KeptAddressName(address), OwnerReferences: []metav1.OwnerReference{pod}},
			Spec: v1alpha1.KeptAddressSpec{
				Address: address.String(), FormerPodUID: uuid.NewUUID(), PodUID: pod.UID, To: benchmarkAddress(1, i).String(), Node: nodeName(i % nodes),
			},
		})
	})
	for _, node := range b.lab.Nodes {
		err = errors.Join(err, await(ctx, node.Name+" to translate them", func(ctx context.Context) error {
			rules, err := node.Run(ctx, "nft", "list", "table", "inet", "drover-kept-v1")
			if has := strings.Count(rules, " : 198.19."); err == nil && has != count {
				err = fmt.Errorf("it has %d", has)
			}
			return err
		}))
	}
	return err
}

func (b bench) judgeAgents(kept int) error {
	var highest float64
	for _, node := range b.lab.Nodes {
		service, err := node.Services.Status(cluster.Agent)
		if err != nil {
			return err
		}
		agent, err := open(node, service.PID)
		if err != nil {
			return err
		}
		peak, err := agent.peakMiB()
		if err != nil {
			return err
		}
		highest = max(highest, peak)
	}
	fmt.Printf("\nWith %d kept addresses, the highest peak of an agent: %.0f MiB\n", kept, highest)
	if highest >= agentLimitMiB {
		return fmt.Errorf("an agent took %.0f MiB, and may take %d", highest, agentLimitMiB)
	}
	return nil
}
