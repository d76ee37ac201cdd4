package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"drover.dev/drover/hack/lab/cluster"
)

const (
	auditPolicyFile = "/etc/kubernetes/audit.yaml"
	auditLog        = "/var/log/audit.log"
	controllerUser  = "system:serviceaccount:drover-system:drover-controller"

	auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules:
  - {level: Metadata, users: ["` + controllerUser + `"]}
  - {level: Metadata, userGroups: ["system:nodes"]}
`
)

// request is what the API server's audit log says of one.
type request struct {
	Verb, RequestURI, UserAgent string
	User                        struct{ Username string }
	ObjectRef                   struct{ Resource string }
	RequestReceivedTimestamp    time.Time
}

func (r request) byController() bool { return r.User.Username == controllerUser }

func (r request) byAgent() bool { return strings.HasPrefix(r.UserAgent, "drover-agent") }

// selectors returns the fields and labels that a watch is narrowed by.
func (r request) selectors() string {
	_, text, _ := strings.Cut(r.RequestURI, "?")
	query, _ := url.ParseQuery(text)
	return strings.TrimSpace(query.Get("fieldSelector") + " " + query.Get("labelSelector"))
}

// startAudit restarts the API server with a log of Drover's requests. Every watch is then made anew, and logged.
func startAudit(ctx context.Context, control *cluster.Machine) error {
	if err := control.Install(ctx, auditPolicyFile, []byte(auditPolicy), 0o644); err != nil {
		return err
	}
	server, err := control.Services.Status(cluster.APIServer)
	if err != nil {
		return err
	}
	server.Spec.Command = append(server.Spec.Command, "--audit-policy-file="+auditPolicyFile, "--audit-log-path="+auditLog)
	// Asked to stop, it would wait for its watches.
	if err := control.Services.Kill(cluster.APIServer); err != nil {
		return err
	}
	return control.Services.Apply(server.Spec)
}

func audited(control *cluster.Machine, since time.Time) (requests []request, err error) {
	text, err := os.ReadFile(control.Path(auditLog))
	for line := range strings.Lines(string(text)) {
		var r request
		// The last line may be half written.
		if json.Unmarshal([]byte(line), &r) == nil && r.RequestReceivedTimestamp.After(since) {
			requests = append(requests, r)
		}
	}
	return requests, err
}

// watches lists the different watches among the requests, and fails if one is wider than it may be.
func watches(requests []request) (lines []string, err error) {
	agents := map[string]bool{}
	for _, r := range requests {
		if r.Verb != "watch" || !r.byAgent() && !r.byController() {
			continue
		}
		who, selectors := "controller", r.selectors()
		if r.byAgent() {
			node := strings.TrimPrefix(r.User.Username, "system:node:")
			if agents[node] = true; !strings.HasSuffix(selectors, "="+node) && !slices.Contains([]string{"keptaddresses", "migrationnodes", "migrationpolicies"}, r.ObjectRef.Resource) {
				err = fmt.Errorf("the agent of %s watches %s", node, r.RequestURI)
			}
			who, selectors = "agent", strings.ReplaceAll(selectors, node, "ITS-NODE")
		} else if r.ObjectRef.Resource == "pods" && selectors == "" {
			err = fmt.Errorf("the controller watches %s", r.RequestURI)
		}
		lines = append(lines, strings.TrimSpace(fmt.Sprintf("%-11s%s %s", who, r.ObjectRef.Resource, selectors)))
	}
	if len(agents) != len(cluster.MachineNames())-1 {
		err = fmt.Errorf("the audit log has the watches of only %d agents", len(agents))
	}
	slices.Sort(lines)
	return slices.Compact(lines), err
}
