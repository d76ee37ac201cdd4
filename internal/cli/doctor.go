package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/doctor"
)

const (
	systemNamespace = "drover-system"
	controllerName  = "drover-controller"
	reinstall       = "Install the Helm chart or install.yaml, as a cluster administrator."
	// maxNamed is how many nodes a finding names.
	maxNamed = 5
)

var oldestKubernetes = version.MajorMinor(1, 32)

// guardPolicies are those without which a node or a user could do harm.
var guardPolicies = []string{"drover-own-migrationnode", "drover-own-report", "drover-own-replacement", "drover-may-evict", "drover-background-deletion", "drover-own-address", "drover-kept-ranges"}

// Installation is Drover in a cluster.
type Installation struct {
	API  client.WithWatch
	Kube kubernetes.Interface
}

// Examine checks the cluster, and changes nothing.
func (in Installation) Examine(ctx context.Context, report *doctor.Report) {
	server, err := in.Kube.Discovery().ServerVersion()
	if err != nil {
		report.Fail("Kubernetes", err.Error(), "Check that `kubectl version` reaches the cluster.")
		return
	}
	if have, parseErr := version.ParseGeneric(server.GitVersion); parseErr != nil || have.LessThan(oldestKubernetes) {
		err = fmt.Errorf("%s is too old", server.GitVersion)
	}
	report.Check("Kubernetes", err, server.GitVersion, "Upgrade to "+oldestKubernetes.String()+" or newer.")

	migrations, err := Migrations(ctx, in.API, "")
	if !report.Check("Resources", err, "PodMigrations can be read", reinstall) {
		return
	}
	_, err = in.Kube.NodeV1().RuntimeClasses().Get(ctx, v1alpha1.RuntimeClass, metav1.GetOptions{})
	report.Check("RuntimeClass", err, v1alpha1.RuntimeClass, reinstall)
	report.Check("Policies", in.checkPolicies(ctx), "nodes and users are held to their own part", reinstall)
	leader, err := in.leader(ctx)
	report.Check("Controller", err, leader+" leads", "See `kubectl -n drover-system describe deployment/drover-controller`, and the events and logs of its pods.")
	if err := in.examineNodes(ctx, report); err != nil {
		report.Fail("Nodes", err.Error(), reinstall)
	}
	for _, m := range migrations {
		s := m.Status
		if !s.Phase.Final() && s.Reason.Info().Recourse != v1alpha1.RecourseWait && s.Deadline != nil && time.Now().After(s.Deadline.Time) {
			report.Warn("Migrations", fmt.Sprintf("%s/%s is %s past its deadline: %s", m.Namespace, m.Name, s.Phase, s.Message),
				"Bring back the agents of both its nodes. If a node is shut down for good, taint it "+corev1.TaintNodeOutOfService+".")
		}
	}
}

func (in Installation) checkPolicies(ctx context.Context) error {
	admission := in.Kube.AdmissionregistrationV1()
	for _, name := range guardPolicies {
		_, policyErr := admission.ValidatingAdmissionPolicies().Get(ctx, name, metav1.GetOptions{})
		_, bindingErr := admission.ValidatingAdmissionPolicyBindings().Get(ctx, name, metav1.GetOptions{})
		if err := errors.Join(policyErr, bindingErr); err != nil {
			return err
		}
	}
	return nil
}

// leader returns the pod that holds the controller's lease.
func (in Installation) leader(ctx context.Context) (string, error) {
	deployment, err := in.Kube.AppsV1().Deployments(systemNamespace).Get(ctx, controllerName, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	if deployment.Status.AvailableReplicas == 0 {
		return "", errors.New("none of its pods is available")
	}
	lease, err := in.Kube.CoordinationV1().Leases(systemNamespace).Get(ctx, controllerName, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	if lease.Spec.HolderIdentity == nil || *lease.Spec.HolderIdentity == "" {
		return "", errors.New("none of its pods leads")
	}
	pod, _, _ := strings.Cut(*lease.Spec.HolderIdentity, "_")
	return pod, nil
}

func (in Installation) examineNodes(ctx context.Context, report *doctor.Report) error {
	var nodes corev1.NodeList
	var list v1alpha1.MigrationNodeList
	if err := errors.Join(in.API.List(ctx, &nodes), in.API.List(ctx, &list)); err != nil {
		return err
	}
	agents := map[string]v1alpha1.MigrationNodeStatus{}
	for _, agent := range list.Items {
		agents[agent.Name] = agent.Status
	}
	var ready, bare, unlabelled, tainted []string
	for _, node := range nodes.Items {
		if slices.ContainsFunc(node.Spec.Taints, v1alpha1.IsNotReadyTaint) {
			tainted = append(tainted, node.Name)
		}
		agent, published := agents[node.Name]
		switch test := meta.FindStatusCondition(agent.Conditions, v1alpha1.ConditionReady); {
		case !published || test == nil:
			bare = append(bare, node.Name)
		case test.Status != metav1.ConditionTrue:
			report.Fail("Nodes", node.Name+" fails its self-test: "+test.Message, "Run `drover-agent doctor` there.")
		case node.Labels[v1alpha1.LabelRuntime] != "true":
			unlabelled = append(unlabelled, node.Name)
		default:
			ready = append(ready, node.Name)
		}
	}
	if bare != nil {
		report.Warn("Nodes", "no agent on "+named(bare),
			"Run `drover-agent install` there, or see `kubectl -n drover-system logs -c install -l app.kubernetes.io/name=drover-installer`.")
	}
	if tainted != nil {
		report.Warn("Nodes", "the taint "+v1alpha1.TaintNotReady+" keeps pods off "+named(tainted),
			"Install Drover there, or remove the taint.")
	}
	if unlabelled != nil {
		report.Fail("Nodes", "no label "+v1alpha1.LabelRuntime+"=true, and so no Drover pods, on "+named(unlabelled), "Run `drover-agent install` there.")
	}
	summary := fmt.Sprintf("%d of %d are ready for live moves", len(ready), len(nodes.Items))
	if len(ready) < 2 {
		report.Fail("Nodes", summary+", and a move takes two", "Set up another node.")
	} else {
		report.OK("Nodes", "%s", summary)
	}
	if versions := versionsOf(list).agentLines(); len(versions) > 1 {
		report.Warn("Versions", "the agents differ: "+strings.Join(versions, "; "), "Finish the upgrade. Until then some moves may be refused in preflight.")
	}
	return nil
}

func named(nodes []string) string {
	if len(nodes) > maxNamed {
		return fmt.Sprintf("%s and %d more", strings.Join(nodes[:maxNamed], ", "), len(nodes)-maxNamed)
	}
	return strings.Join(nodes, ", ")
}
