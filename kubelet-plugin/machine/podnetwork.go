package machine

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/network"
	"drover.dev/drover/network/setup"
)

// A pod whose containers may change its network has its set-up carried. That of any other pod is its CNI's,
// which makes it again for the replacement; the target only checks that it has.

// networkSetup is the field of that name in a BeginRequest. It has either Routes or Own.
type networkSetup struct {
	Routes setup.RouteSummary `json:"routes"`
	Own    *setup.Setup       `json:"own,omitempty"`
	// Debugged describes the sysctls that are set, if only an ephemeral container could have changed them.
	Debugged []string `json:"debugged,omitempty"`
}

func powersOf(containers ...corev1.Container) (powers setup.Powers) {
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

func podPowers(object *corev1.Pod, pod journal.Pod) (setup.Powers, error) {
	powers := powersOf(slices.Concat(object.Spec.InitContainers, object.Spec.Containers)...)
	if !powers.Sysctls {
		return powers, nil
	}
	var err error
	powers.IPC, err = ipcOf(pod)
	return powers, err
}

// debugPowers are those of the ephemeral containers. The replacement has none, and so is not given what only they could make.
func debugPowers(object *corev1.Pod) setup.Powers {
	var containers []corev1.Container
	for _, c := range object.Spec.EphemeralContainers {
		containers = append(containers, corev1.Container(c.EphemeralContainerCommon))
	}
	return powersOf(containers...)
}

func ipcOf(pod journal.Pod) (string, error) {
	pid, err := pod.Sandbox.Pid()
	return fmt.Sprintf("/proc/%d/ns/ipc", pid), err
}

func describeSysctls(pod journal.Pod, describe func(network.Pod, string) ([]string, error)) ([]string, error) {
	ipc, err := ipcOf(pod)
	if err != nil {
		return nil, err
	}
	return describe(pod.Network(), ipc)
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
	if !debugPowers(object).Network || powers.Network {
		return setup.Unportable(pod.Network(), powers)
	}
	routes, routesErr := setup.Routes(pod.Network())
	others, err := setup.Own(pod.Network())
	oddments, oddmentsErr := setup.Oddments(pod.Network())
	return slices.Concat(others, oddments, routes.Unusual()), errors.Join(routesErr, err, oddmentsErr)
}

func summarise(pod network.Pod) (setup.RouteSummary, error) {
	summary, routesErr := setup.Routes(pod)
	others, err := setup.Own(pod)
	return append(summary, others...), errors.Join(routesErr, err)
}

func encodeSetup(object *corev1.Pod, pod journal.Pod) ([]byte, error) {
	powers, err := podPowers(object, pod)
	if err != nil {
		return nil, err
	}
	var sent networkSetup
	if !powers.Network {
		if sent.Routes, err = summarise(pod.Network()); err != nil {
			return nil, err
		}
	}
	if powers.Network || powers.Sysctls {
		if sent.Own, err = setup.Read(pod.Network(), powers); err != nil {
			return nil, err
		}
	}
	if debugPowers(object).Sysctls && !powers.Sysctls {
		if sent.Debugged, err = describeSysctls(pod, setup.ChangedSysctls); err != nil {
			return nil, err
		}
	}
	return json.Marshal(sent)
}

// acceptSetup goes by the replacement's own spec: it is given nothing that its containers could not have made.
// It calls rerouted if it has replaced the routes.
func (a *arrival) acceptSetup(object *corev1.Pod, pod journal.Pod, encoded []byte, rerouted func() error) error {
	var sent networkSetup
	if err := json.Unmarshal(encoded, &sent); err != nil {
		return err
	}
	powers, err := podPowers(object, pod)
	if err != nil {
		return err
	}
	if len(sent.Debugged) > 0 {
		fresh, err := describeSysctls(pod, setup.AllSysctls)
		lacking := slices.DeleteFunc(sent.Debugged, func(setting string) bool { return slices.Contains(fresh, setting) })
		if err := cmp.Or(err, ownSetupProblem(lacking)); err != nil {
			return err
		}
	}
	carried := sent.Own != nil
	if !carried || !powers.Network {
		fresh, err := summarise(pod.Network())
		if err != nil {
			return err
		}
		if err := ownSetupProblem(sent.Routes.Diff(fresh)); err != nil || !carried {
			return err
		}
	}
	a.installing.Lock()
	defer a.installing.Unlock()
	err = a.installer.Install(pod.Network(), powers, sent.Own)
	if refused, ok := errors.AsType[*setup.Error](err); ok {
		return ownSetupProblem([]string{refused.Error()})
	} else if err != nil {
		return err
	}
	return rerouted()
}
