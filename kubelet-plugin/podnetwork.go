package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/network"
)

// A pod whose containers may change its network has its set-up carried. That of any other pod is its CNI's,
// which makes it again for the replacement; the target only checks that it has.

// networkSetup is the field of that name in a BeginRequest. It has either the summary's routes, or Own.
type networkSetup struct {
	network.RouteSummary
	Own *network.Setup `json:"own,omitempty"`
}

func powersOf(containers ...corev1.Container) (powers network.Powers) {
	for _, c := range containers {
		security := ptr.Deref(c.SecurityContext, corev1.SecurityContext{})
		has := func(capability string) bool {
			return ptr.Deref(security.Privileged, false) || slices.ContainsFunc(ptr.Deref(security.Capabilities, corev1.Capabilities{}).Add,
				func(added corev1.Capability) bool {
					return strings.EqualFold(string(added), capability) || strings.EqualFold(string(added), "ALL")
				})
		}
		powers.Network, powers.Sysctls = powers.Network || has("NET_ADMIN"), powers.Sysctls || has("SYS_ADMIN")
	}
	return powers
}

func podPowers(object *corev1.Pod, pod journal.Pod) (network.Powers, error) {
	powers := powersOf(slices.Concat(object.Spec.InitContainers, object.Spec.Containers)...)
	if !powers.Sysctls {
		return powers, nil
	}
	pid, err := pod.Sandbox.Pid()
	powers.IPC = fmt.Sprintf("/proc/%d/ns/ipc", pid)
	return powers, err
}

func ownSetupProblem(parts []string) error {
	if len(parts) == 0 {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonOwnNetworkSetup, "the pod has %s", strings.Join(parts, "; "))
}

// unportableNetwork describes what the pod's replacement would lack.
func unportableNetwork(object *corev1.Pod, pod journal.Pod) ([]string, error) {
	powers, err := podPowers(object, pod)
	if err != nil {
		return nil, err
	}
	// The replacement has no ephemeral containers, and so is not given what only they could make.
	debugged := slices.ContainsFunc(object.Spec.EphemeralContainers, func(c corev1.EphemeralContainer) bool {
		return powersOf(corev1.Container(c.EphemeralContainerCommon)).Network
	})
	if !debugged || powers.Network {
		return network.Unportable(pod.Network(), powers)
	}
	routes, routesErr := network.Routes(pod.Network())
	others, err := network.OwnSetup(pod.Network())
	return append(others, routes.Unusual()...), errors.Join(routesErr, err)
}

func summarise(pod network.Pod) (network.RouteSummary, error) {
	summary, routesErr := network.Routes(pod)
	others, err := network.OwnSetup(pod)
	summary.Routes = append(summary.Routes, others...)
	return summary, errors.Join(routesErr, err)
}

// sentSetup is what the source remembers of its last Begin.
type sentSetup struct {
	object  *corev1.Pod
	encoded []byte
	// bound holds the addresses that the pod's sockets have.
	bound []string
}

func (s *source) encodeSetup() ([]byte, error) {
	powers, err := podPowers(s.setup.object, s.record.Pod)
	if err != nil {
		return nil, err
	}
	var setup networkSetup
	if !powers.Network {
		if setup.RouteSummary, err = summarise(s.record.Pod.Network()); err != nil {
			return nil, err
		}
	}
	if powers.Network || powers.Sysctls {
		if setup.Own, err = network.ReadSetup(s.record.Pod.Network(), powers); err != nil {
			return nil, err
		}
	}
	return json.Marshal(setup)
}

// resendSetup is called while the pod is frozen. It costs nothing unless a running container may change the network.
func (s *source) resendSetup(ctx context.Context) error {
	if powersOf(lastingContainers(s.setup.object)...) == (network.Powers{}) {
		return nil
	}
	if encoded, err := s.encodeSetup(); err != nil || bytes.Equal(encoded, s.setup.encoded) {
		return err
	}
	unportable, err := unportableNetwork(s.setup.object, s.record.Pod)
	if err := errors.Join(err, ownSetupProblem(unportable)); err != nil {
		return err
	}
	return s.introduce(ctx)
}

// receivedSetup is what the target remembers of earlier calls of Begin.
type receivedSetup struct {
	mu        sync.Mutex
	installer network.Installer
}

// acceptSetup goes by the replacement's own spec: it is given nothing that its containers could not have made.
func (t *target) acceptSetup(encoded []byte) error {
	var setup networkSetup
	if err := json.Unmarshal(encoded, &setup); err != nil {
		return err
	}
	pod := t.snapshot().Pod
	object := t.cluster.Pod(pod.Namespace, pod.Name, pod.UID)
	if object == nil {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "the replacement is gone")
	}
	powers, err := podPowers(object, pod)
	if err != nil {
		return err
	}
	carried := setup.Own != nil
	if !carried || !powers.Network {
		fresh, err := summarise(pod.Network())
		if err != nil {
			return err
		}
		if err := ownSetupProblem(setup.Diff(fresh)); err != nil || !carried {
			return err
		}
	}
	t.setup.mu.Lock()
	defer t.setup.mu.Unlock()
	err = t.setup.installer.Install(pod.Network(), powers, setup.Own)
	if refused, ok := errors.AsType[*network.SetupError](err); ok {
		return ownSetupProblem([]string{refused.Error()})
	}
	return err
}
