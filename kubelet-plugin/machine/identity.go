package machine

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/addresses"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/flows"
)

const reservationPatience, reservationPoll = 30 * time.Second, 20 * time.Millisecond

// planAddresses fails for a pod that knows its address and cannot keep it.
func planAddresses(ctx context.Context, keeper *addresses.Keeper, object *corev1.Pod, pod journal.Pod, keepsName bool) (plan v1alpha1.AddressPlan, err error) {
	if v1alpha1.PinsAddress(object) {
		// A CNI with host-local takes no notice of the annotation.
		if obstacle, err := keeper.Obstacle(ctx, pod.Addresses); err != nil || obstacle != "" {
			return v1alpha1.AddressPlan{Pinned: true}, err
		}
	}
	if !v1alpha1.SwitchOr(object, v1alpha1.AnnotationKeepAddress, true) {
		return plan, nil
	}
	outfit, err := address.OutfitOf(pod.Network())
	if err != nil {
		return plan, err
	}
	plan.Kept = attempt.EncodeAddresses(slices.SortedFunc(maps.Values(outfit), netip.Addr.Compare))
	evidence, err := knowsAddress(object, pod)
	if len(outfit) == 0 && v1alpha1.SwitchOr(object, v1alpha1.AnnotationKeepAddress, false) {
		evidence = "it has the annotation " + v1alpha1.AnnotationKeepAddress
	}
	if err != nil || evidence == "" && len(outfit) == 0 && !keepsName {
		return plan, err
	}
	if plan.Pinned, err = keeper.GivesAgain(ctx); plan.Pinned || err != nil {
		return plan, err
	}
	obstacle, err := keeper.Obstacle(ctx, pod.Addresses)
	switch {
	case err != nil:
	case obstacle == "" && evidence == "" && len(outfit) > 0:
		plan.Passing = true
	case obstacle == "":
		plan.Kept = append(plan.Kept, attempt.EncodeAddresses(pod.Addresses)...)
	case evidence != "" && !allow.Of(object.Annotations).Has(allow.NewAddress):
		err = v1alpha1.Problemf(v1alpha1.ReasonAddressNotKept, "the pod needs its address, as %s, and %s (%s)", evidence, obstacle, allow.NewAddress.Hint())
	}
	return plan, err
}

// addressOutlasted fails for a program that knows its address, which is no longer its own when a snapshot is restored.
func addressOutlasted(object *corev1.Pod, pod journal.Pod) error {
	outfit, err := address.OutfitOf(pod.Network())
	if err != nil {
		return err
	}
	pod.Addresses = outfit.Inside(pod.Network()).Addrs
	evidence, err := knowsAddress(object, pod)
	if err != nil || evidence == "" || allow.Of(object.Annotations).Has(allow.NewAddress) || !v1alpha1.SwitchOr(object, v1alpha1.AnnotationKeepAddress, true) {
		return err
	}
	return v1alpha1.Problemf(v1alpha1.ReasonAddressNotKept, "the pod needs its address, as %s, and a snapshot does not keep that (%s)", evidence, allow.NewAddress.Hint())
}

// knowsAddress says what shows that the program knows one of the pod's present addresses, or is empty.
func knowsAddress(object *corev1.Pod, pod journal.Pod) (string, error) {
	if metav1.HasAnnotation(object.ObjectMeta, v1alpha1.AnnotationKeptPin) {
		return "an earlier move has kept it", nil
	}
	_, moved := object.Annotations[v1alpha1.AnnotationOrigin]
	for _, c := range pod.Checkpoint().Containers {
		spec, err := c.Bundle.Spec()
		if err != nil {
			return "", err
		}
		var texts []string
		// A program may have overwritten its own copy, as Redis does. A restored one never saw this spec.
		if !moved || replacement.Restarts(object) > 0 {
			texts = slices.Concat(spec.Process.Env, spec.Process.Args)
		}
		pids, _ := c.Pids()
		for _, pid := range pids {
			for _, file := range []string{"environ", "cmdline"} {
				text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file)) // It may have ended.
				texts = append(texts, string(text))
			}
		}
		for _, addr := range pod.Addresses {
			if slices.ContainsFunc(texts, func(text string) bool { return mentions(text, addr) }) {
				return fmt.Sprintf("container %s has %s in its environment or its arguments", c.Name, addr), nil
			}
		}
	}
	return flows.BoundTo(pod.Network())
}

// mentions does not take 10.0.0.1 for a part of 10.0.0.12.
func mentions(text string, addr netip.Addr) bool {
	digits := "0123456789"
	if addr.Is6() {
		digits += "abcdef:"
	}
	pieces := strings.Split(text, addr.String())
	for i := 1; i < len(pieces); i++ {
		if strings.TrimRight(pieces[i-1], digits) == pieces[i-1] && strings.TrimLeft(pieces[i], digits) == pieces[i] {
			return true
		}
	}
	return false
}

// PlanAddresses implements source.Network.
func (d *departure) PlanAddresses(ctx context.Context, m *v1alpha1.PodMigration, object *corev1.Pod) (v1alpha1.AddressPlan, error) {
	return planAddresses(ctx, d.addresses, object, d.pod, m.Status.Ledger.Sequence.KeepName)
}

// Reserve implements source.Network.
func (d *departure) Reserve(ctx context.Context, plan v1alpha1.AddressPlan) error {
	if !plan.Passing && !slices.Contains(plan.Kept, d.pod.Addresses[0].String()) {
		return nil
	}
	reserved := func(ctx context.Context) (bool, error) { return d.addresses.Reserved(ctx, d.pod.Addresses) }
	if err := wait.PollUntilContextTimeout(ctx, reservationPoll, reservationPatience, true, reserved); err != nil {
		return fmt.Errorf("wait for the pod's address to be reserved: %w", err)
	}
	return nil
}

// toWear goes by the node's state, so that it is right after a restart too.
func (d *departure) toWear(ctx context.Context, object *corev1.Pod) ([]netip.Addr, error) {
	if !v1alpha1.SwitchOr(object, v1alpha1.AnnotationKeepAddress, true) {
		return nil, nil
	}
	if outfit, err := address.OutfitOf(d.pod.Network()); err != nil || len(outfit) > 0 {
		return slices.SortedFunc(maps.Values(outfit), netip.Addr.Compare), err
	}
	if reserved, err := d.addresses.Reserved(ctx, d.pod.Addresses); !reserved || err != nil {
		return nil, err
	}
	return d.pod.Addresses, nil
}

// CallsAPI implements source.Network.
func (d *departure) CallsAPI() (bool, error) { return callsAPI(d.pod) }

// callsAPI goes by the pod's connections: client-go keeps one open for longer than it keeps a token.
func callsAPI(pod journal.Pod) (bool, error) {
	spec, err := pod.Containers[0].Bundle.Spec()
	if err != nil {
		return false, err
	}
	variables := map[string]string{}
	for _, variable := range spec.Process.Env {
		name, value, _ := strings.Cut(variable, "=")
		variables[name] = value
	}
	server, _ := netip.ParseAddrPort(net.JoinHostPort(variables["KUBERNETES_SERVICE_HOST"], variables["KUBERNETES_SERVICE_PORT"]))
	if !server.IsValid() {
		// The variable has a host name, of which only the port can be recognised.
		server, _ = netip.ParseAddrPort("0.0.0.0:" + variables["KUBERNETES_SERVICE_PORT"])
	}
	return flows.Calls(pod.Network(), server)
}
