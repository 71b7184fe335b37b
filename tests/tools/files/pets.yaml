openapi: 3.0.3
info: {title: Pets, version: 2026-01-01}
servers:
  - url: http://127.0.0.1:{port}/api
    variables:
      port: {default: "8080"}
paths:
  /pets:
    get:
      operationId: pets.list
      summary: Lists pets.
      parameters:
        - {name: tags, in: query, explode: false, schema: {type: array, items: {type: string}}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, exclusiveMinimum: true}}
        - {name: Host, in: header, schema: {type: string}}
      responses:
        200:
          description: The pets.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Pet"}}
    post:
      operationId: addPet
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Pet"}
      responses:
        201: {description: Added.}
  /pets/{id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    put:
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema: {type: object}
    post:
      operationId: uploadPhoto
      requestBody:
        content:
          image/png: {}
components:
  parameters:
    Id: {name: id, in: path, schema: {type: integer}}
  schemas:
    Pet:
      type: object
      required: [id, name]
      properties:
        id: {type: integer, readOnly: true}
        name: {type: string, nullable: true}
        mother: {$ref: "#/components/schemas/Pet"}
    Unused: {type: string}
