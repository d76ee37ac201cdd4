// Command apidoc prints the API reference of the CRDs that it is given. `make generate` runs it.
package main

import (
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/yaml"
)

type schema = apiextensionsv1.JSONSchemaProps

func main() {
	log.SetFlags(0)
	fmt.Print("# API reference\n\n`make generate` writes this page from the types in `api/`. `kubectl explain` shows the same. [Reasons](reasons.md) have their own page.\n")
	for _, file := range os.Args[1:] {
		var crd apiextensionsv1.CustomResourceDefinition
		text, err := os.ReadFile(file)
		if err == nil {
			err = yaml.Unmarshal(text, &crd)
		}
		if err != nil {
			log.Fatalf("%s: %v", file, err)
		}
		for _, version := range crd.Spec.Versions {
			root := version.Schema.OpenAPIV3Schema
			fmt.Printf("\n## %s\n\n`%s/%s`, scope %s. %s\n", crd.Spec.Names.Kind, crd.Spec.Group, version.Name, crd.Spec.Scope, oneLine(root.Description))
			fmt.Print("\n| Field | Type | Meaning |\n|---|---|---|\n")
			printFields("spec", root.Properties["spec"])
			printFields("status", root.Properties["status"])
			for _, name := range slices.Sorted(maps.Keys(root.Properties)) {
				if field := root.Properties[name]; !slices.Contains([]string{"apiVersion", "kind", "metadata", "spec", "status"}, name) {
					fmt.Printf("| `%s` | %s | %s |\n", name, typeOf(field), meaning(field))
				}
			}
		}
	}
}

func printFields(path string, object schema) {
	for _, name := range slices.Sorted(maps.Keys(object.Properties)) {
		field := object.Properties[name]
		name, kind := path+"."+name, typeOf(field)
		if slices.Contains(object.Required, name[len(path)+1:]) {
			kind += ", required"
		}
		fmt.Printf("| `%s` | %s | %s |\n", name, kind, meaning(field))
		if field.Items != nil {
			name, field = name+"[]", *field.Items.Schema
		}
		// Conditions are as everywhere in Kubernetes, and the ledger is the controller's own.
		if !strings.HasSuffix(name, ".conditions[]") && !strings.HasSuffix(name, ".ledger") {
			printFields(name, field)
		}
	}
}

func typeOf(field schema) string {
	switch {
	case field.Items != nil:
		return "list of " + typeOf(*field.Items.Schema)
	case field.AdditionalProperties != nil && field.AdditionalProperties.Schema != nil:
		return "map of " + typeOf(*field.AdditionalProperties.Schema)
	case field.Format == "date-time":
		return "time"
	case field.XIntOrString:
		return "integer or string"
	}
	return field.Type
}

func meaning(field schema) string {
	text := oneLine(field.Description)
	if field.Enum != nil {
		var values []string
		for _, value := range field.Enum {
			values = append(values, code(value))
		}
		text += " One of " + strings.Join(values, ", ") + "."
	}
	if field.Minimum != nil && field.Maximum != nil {
		text += fmt.Sprintf(" From %.0f to %.0f.", *field.Minimum, *field.Maximum)
	}
	if field.Default != nil {
		text += " Default " + code(*field.Default) + "."
	}
	return strings.TrimSpace(text)
}

func code(value apiextensionsv1.JSON) string { return "`" + strings.Trim(string(value.Raw), `"`) + "`" }

func oneLine(text string) string {
	return strings.ReplaceAll(strings.Join(strings.Fields(text), " "), "|", `\|`)
}
